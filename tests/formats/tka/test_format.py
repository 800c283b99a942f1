"""The format is kept for good: its fixture stays readable, and its page stays enough to read it."""

import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.values.coding import encoder, transforms
from tensorkeep.values.coding.fields import Fields
from tensorkeep.values.coding.transforms import Transform
from tests.formats.tka import handmade, runs
from tests.formats.tka.decoder import Decoder
from tests.formats.tka.handmade import FIXTURE

RECORDED = json.loads(FIXTURE.with_suffix(".json").read_text())


def test_the_fixture_has_each_transform_and_coding_and_the_page_decodes_it():
    decoder = Decoder(FIXTURE.read_bytes())
    assert runs.digests(decoder.items()) == RECORDED
    assert decoder.items_without_the_index() == decoder.items()
    assert {transform for transform, _ in decoder.transforms} == set(range(6))
    assert {width for _, width in decoder.transforms} == {1, 2, 4, 8}
    assert decoder.codings == set(range(4))


def test_the_fixture_is_extracted(tmp_path):
    assert tk.extract(FIXTURE, tmp_path).complete
    assert runs.digests(runs.snapshot(tmp_path)) == RECORDED


def test_the_page_decodes_what_is_written_today(tmp_path):
    (run := tmp_path / "run").mkdir()
    tk.archive(runs.write_every_transform(run), tmp_path / "run.tka")
    assert Decoder((tmp_path / "run.tka").read_bytes()).items() == runs.snapshot(run)


@settings(max_examples=60)
@given(st.data())
def test_any_bits_survive_whichever_transform_is_chosen(data):
    names = ["float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e8m0fnu"]
    names += ["complex64", "int64", "int16", "bool"]
    dtype, other = (DTYPES[data.draw(st.sampled_from(names))] for _ in range(2))
    count = data.draw(st.sampled_from([1, 7, 300, 5000]))
    chance = np.random.default_rng(data.draw(st.integers(0, 99)))
    masks = st.sampled_from([0, 1, 0x3F, 0x7F, 0xFF])
    values, base = (
        chance.integers(0, 256, count * each.word, np.uint8) & data.draw(masks)
        for each in (dtype, other)
    )
    if dtype.word == other.word and data.draw(st.booleans()):
        values = base ^ (chance.random(len(base)) < 0.1)
    layout = encoder.ChunkLayout(dtype, 17, data.draw(st.integers(0, 16)))
    transform, packed = encoder.encode(values.data, layout, encoder.Base(base.data, other))

    fields, width = Fields(transform.pack_parameters() + packed), transform.width
    read = Transform.read(fields, transform.method, width, len(values) // width)
    residuals = transforms.read_values(fields, len(values) // width, width)
    decoded = read.undo(residuals, base.data if transform.method.has_base else None)
    assert decoded.tobytes() == values.tobytes()


def test_a_newer_version_is_refused_and_not_taken_for_damage(tmp_path):
    data = bytearray(FIXTURE.read_bytes())
    struct.pack_into("<H", data, 25, 2)
    (path := tmp_path / "new.tka").write_bytes(handmade.resealed(data))
    for use in (lambda: tk.extract(path, tmp_path / "out"), lambda: tk.load(path / "step-0.pt")):
        with pytest.raises(tk.FormatError, match=r"version 2.*Upgrade"):
            use()


@pytest.mark.parametrize(
    ("at", "unknown"), [(4, "frames of kind 'Z'"), (17, "transform 90"), (29, "coding 90")]
)
def test_what_a_later_release_may_add_asks_for_an_upgrade(at, unknown, tmp_path):
    data = bytearray(FIXTURE.read_bytes())
    for kind, offset, _ in list(Decoder(bytes(data)).frames()):
        if kind == "C" and data[offset + 17] < 2:  # whose planes follow its header
            data[offset + at] = ord("Z")
    (path := tmp_path / "new.tka").write_bytes(handmade.resealed(data))
    for use in (
        lambda: tk.extract(path, tmp_path / "out"),
        lambda: tk.load(path / "step-0.pt"),
        lambda: tk.verify(path),
    ):
        with pytest.raises(tk.FormatError, match=rf"{unknown}.*Upgrade"):
            use()
