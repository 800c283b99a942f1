"""Part of a large record is checked by reading only its chunks."""

import io
import random
import zipfile
import zlib

import pytest
import torch

import tensorkeep as tk
from tensorkeep.files.stored import CHUNK_BYTES, RunningSum

TABLE = "archive/.chunk_sums"
ROW = 4000  # bytes, so that some rows lie in two chunks
WEIGHT = torch.arange(1000 * 1000, dtype=torch.float32).view(1000, 1000)


class Counting(io.BytesIO):
    count = 0

    def readinto(self, out):
        self.count += len(out)
        return super().readinto(out)


def by_save(path):
    tk.save({"w": WEIGHT}, path)


def by_appending(path):
    with tk.create(path) as out:
        for rows in WEIGHT.split(77):
            out.append("w", rows)


def by_appending_in_turn(path):
    with tk.create(path) as out:
        for rows in WEIGHT.split(300):
            out.append("w", rows)
            out.append("other", rows[:, :2])


@pytest.fixture
def path(tmp_path):
    by_save(tmp_path / "a.pt")
    return tmp_path / "a.pt"


def damage_row(path, row):
    data = bytearray(path.read_bytes())
    data[data.index(WEIGHT[row].numpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)


def rezip(path, edits):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in records.items():
            new.writestr(name, edits.get(name, bytes)(data))


def test_the_sums_do_not_depend_on_how_the_bytes_arrive():
    dice = random.Random(0)
    for size in (0, 1, CHUNK_BYTES, 3 * CHUNK_BYTES, 3 * CHUNK_BYTES + 1):
        data, summed = memoryview(dice.randbytes(size)), RunningSum()
        while summed.size < size:
            summed.add(data[summed.size :][: dice.choice([0, 7, CHUNK_BYTES, 300_000])])
        ends = range(CHUNK_BYTES, size + CHUNK_BYTES, CHUNK_BYTES)
        assert summed.sums == [zlib.crc32(data[:end]) for end in ends]


@pytest.mark.parametrize("write", [by_save, by_appending, by_appending_in_turn])
def test_damage_shows_in_the_slices_that_touch_it_and_in_no_others(tmp_path, write):
    write(path := tmp_path / "a.pt")
    assert torch.equal(torch.load(path, mmap=True)["w"], WEIGHT)
    damage_row(path, 500)
    with tk.open(path) as checkpoint:
        lazy = checkpoint.tensors["w"]
        for index in (0, 999, [9, 990, 2], slice(3, 400), slice(600, None), (slice(0, 300), 5)):
            assert torch.equal(lazy[index].torch(), WEIGHT[index])
        for index in (500, [1, 500], slice(100, 900), (slice(None), 2)):
            with pytest.raises(tk.CorruptError, match="CRC-32") as caught:
                lazy[index].numpy()
            assert list(caught.value.paths) == ["w"]


def test_only_checks_its_part_unless_told_not_to(tmp_path):
    tk.save({"all": WEIGHT, "early": WEIGHT[:9], "late": WEIGHT[500:509]}, path := tmp_path / "a")
    damage_row(path, 500)
    assert torch.equal(tk.load(path, only="early")["early"], WEIGHT[:9])
    with pytest.raises(tk.CorruptError):
        tk.load(path, only="late")
    assert (tk.load(path, only="late", verify=False)["late"] != WEIGHT[500:509]).sum() == 1


def test_a_part_that_is_copied_into_a_model_reads_only_its_chunks():
    file, model = Counting(tk.dumps({"weight": WEIGHT[500:509], "all": WEIGHT})), torch.nn.Module()
    model.weight = torch.nn.Parameter(torch.empty(9, 1000))
    tk.load_into(model, file, strict=False)
    assert torch.equal(model.weight, WEIGHT[500:509])
    assert file.count < 2 * CHUNK_BYTES
    damaged = file.getvalue().replace(WEIGHT[503].numpy().tobytes(), bytes(ROW))
    with pytest.raises(tk.CorruptError):
        tk.load_into(model, io.BytesIO(damaged), strict=False)


def test_a_row_reads_its_chunks_once(path):
    with tk.open(file := Counting(path.read_bytes())) as checkpoint:
        for least, most in [(CHUNK_BYTES, CHUNK_BYTES + 1000), (ROW, ROW)]:
            file.count = 0
            checkpoint.tensors["w"][500].numpy()
            assert least <= file.count <= most


def test_a_small_record_has_no_table_and_is_checked_whole(tmp_path):
    tk.save({"w": WEIGHT[:60]}, path := tmp_path / "a.pt")
    with zipfile.ZipFile(path) as file:
        assert TABLE not in file.namelist()
    damage_row(path, 7)
    with tk.open(path) as checkpoint, pytest.raises(tk.CorruptError):
        checkpoint.tensors["w"][7].numpy()


@pytest.mark.parametrize(
    "edit",
    [
        lambda table: table[:12] + bytes(len(table) - 16) + table[-4:],
        lambda table: table[:-5],
        lambda table: bytes(len(table)),
        lambda table: b"\xff" * len(table),
        lambda _: b"",
    ],
    ids=["wrong sums", "cut", "zeros", "ones", "empty"],
)
def test_a_wrong_table_does_not_make_sound_tensors_look_damaged(path, edit):
    rezip(path, {TABLE: edit})
    with tk.open(path) as checkpoint:
        assert torch.equal(checkpoint.tensors["w"][500].torch(), WEIGHT[500])


def test_a_record_that_another_tool_replaced_is_sound_and_still_cheap(path):
    rezip(path, {"archive/data/0": lambda _: (-WEIGHT).numpy().tobytes()})
    assert tk.verify(path).ok
    with tk.open(file := Counting(path.read_bytes())) as checkpoint:
        file.count = 0
        assert torch.equal(checkpoint.tensors["w"][500].torch(), -WEIGHT[500])
        assert file.count < 2 * ROW


def test_no_command_lists_or_copies_the_table(path, tmp_path):
    reports = [tk.inspect(path), tk.explain(path), tk.shrink(path, tmp_path / "b.pt")]
    reports.append(tk.convert(path, tmp_path / "c.safetensors"))
    assert not any(".chunk_sums" in str(each) or "extra zip" in str(each) for each in reports)
    assert (tmp_path / "b.pt").read_bytes() == path.read_bytes()
