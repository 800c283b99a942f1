"""The writer's templates and the reader's shortcut, each against the plain path."""

import io
import pickle
import pickletools
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.pickling import reader, writer
from tests.handmade import zipped
from tests.support import assert_same, stock_dumps, storage_id


@st.composite
def checkpoints(draw):
    """Few kinds of tensors, so that each kind comes again: new, as a view, and as itself."""
    shapes = draw(st.lists(st.sampled_from([(), (0,), (3,), (300, 2), (1, 2, 3, 4)]), min_size=1))
    tensors = []
    for number in range(draw(st.integers(1, 40))):
        how = draw(st.sampled_from(["new", "new", "new", "again", "view", "grad", "parameter"]))
        if tensors and how in ("again", "view"):
            earlier = draw(st.sampled_from(tensors))
            tensors.append(earlier if how == "again" else earlier.detach().flatten()[1:])
            continue
        dtype = draw(st.sampled_from([torch.float32, torch.bfloat16]))
        made = torch.full(draw(st.sampled_from(shapes[:2])), number, dtype=dtype)
        made.requires_grad_(how == "grad")
        tensors.append(torch.nn.Parameter(made) if how == "parameter" else made)
    names = [f"{draw(st.sampled_from(['w', 'é', 'X(']))}{at}" for at in range(len(tensors))]
    # The memo's slots get wider after 256.
    earlier = [str(number) for number in range(draw(st.sampled_from([0, 250, 300])))]
    return earlier, draw(st.sampled_from([tensors, dict(zip(names, tensors, strict=True))])), names


def sharing(loaded):
    tensors = list(loaded[1].values() if isinstance(loaded[1], dict) else loaded[1])
    keys = [(id(each), storage_id(each) if each.numel() else None) for each in tensors]
    return [[column.index(key) for key in column] for column in zip(*keys, strict=True)]


@settings(max_examples=60)
@given(checkpoints())
def test_templates_write_what_the_plain_path_does(saved):
    quickly = tk.dumps(saved)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(writer._BRANCHES, Tensor, writer._TreePickler._rebuilt)
        plainly = tk.dumps(saved)
    assert quickly == plainly
    loaded = [torch.load(io.BytesIO(data)) for data in (quickly, plainly)]
    for each in loaded:
        assert_same(each, saved)
    assert sharing(loaded[0]) == sharing(loaded[1]) == sharing(saved)


def test_the_shortcut_reads_what_the_plain_path_does():
    counts = []

    def counting(*args):
        counts.append((found := shortcut(*args))[0])
        return found

    @settings(max_examples=60)
    @given(checkpoints(), st.sampled_from([stock_dumps, tk.dumps]))
    def compare(saved, dumps):
        data, loaded = dumps(saved), []
        for read_tensors in (counting, lambda *_: (0, 0)):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(reader, "read_tensors", read_tensors)
                loaded.append(tk.loads(data))
        assert_same(*loaded)
        assert sharing(loaded[0]) == sharing(loaded[1]) == sharing(saved)

    shortcut = reader.read_tensors
    compare()
    assert max(counts) > 1


def ending_in(opcodes):
    """Stock's file of a list of 100 tensors, with more opcodes, given the last tensor's slot."""
    with zipfile.ZipFile(io.BytesIO(stock_dumps([torch.zeros(4) for _ in range(100)]))) as file:
        pickled = file.read("archive/data.pkl")
    slot = [slot for code, slot, _ in pickletools.genops(pickled) if "PUT" in code.name][-1]
    return zipped(pickled[:-1] + opcodes(slot) + pickle.STOP, *[bytes(16)] * 100)


@pytest.mark.parametrize(
    "get",
    [
        lambda slot: b"j" + slot.to_bytes(4, "little"),
        lambda slot: b"g%d\n" % slot,
        lambda slot: b"g +%d\n" % slot,
    ],
)
def test_the_shortcut_fills_a_slot_however_its_get_is_spelled(get):
    loaded = tk.loads(ending_in(lambda slot: get(slot) + pickle.APPEND))
    assert len(loaded) == 101
    assert loaded[-1] is loaded[-2]


def test_a_slot_that_depends_on_the_skipped_ones_is_not_guessed():
    with pytest.raises(tk.CorruptError, match="two protocols"):
        tk.loads(ending_in(lambda _: pickle.MEMOIZE))
