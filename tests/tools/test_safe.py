"""`verify --safe`. The call that these files make only counts how often it was made."""

import argparse
import base64
import collections
import datetime
import gzip
import io
import json
import pathlib
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.support import corpus, stock_dumps

CALLS = []
NAME = f"{__name__}.count"
CALL = f"c{__name__}\ncount\n)R".encode()


def count():
    CALLS.append(1)


class Counting:
    def __reduce__(self):
        return count, ()


class FromBytes:
    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


@pytest.fixture(autouse=True)
def nothing_runs():
    CALLS.clear()
    yield
    assert not CALLS


def zipped(members, onto=b""):
    buffer = io.BytesIO(onto)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, data in members:
            archive.writestr(name, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def tarred(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def written(write, *args, **options):
    write(buffer := io.BytesIO(), *args, **options)
    return buffer.getvalue()


def legacy(obj):
    return stock_dumps(obj, _use_new_zipfile_serialization=False)


GOOD, BAD = stock_dumps({"w": torch.ones(2)}), stock_dumps({"w": Counting()})
OBJECTS = np.array([Counting()], object)
SERIALIZED = {":serialized:": base64.b64encode(pickle.dumps(Counting())).decode()}
ORDINARY = {
    "model": torch.nn.BatchNorm1d(2).state_dict(),
    "parameter": torch.nn.Parameter(torch.ones(2)),
    "sparse": torch.eye(2).to_sparse(),
    "meta": torch.empty(2, device="meta"),
    "arguments": argparse.Namespace(out=pathlib.Path("a"), shape=torch.Size([1]), tags={"a"}),
    "numpy": [np.arange(3), np.float32(1), np.random.get_state(), np.array([{}, "a"], object)],
    "numbers like gzip": np.array([0x1F, 0x8B, 8, 0, 1, 2, 3], np.uint8),
    "others": [datetime.date(2020, 1, 2), collections.Counter("ab"), b"bytes of no kind", 1j],
    "torch": [torch.bfloat16, torch.device("cpu"), torch.__version__, torch.get_rng_state()],
    "held": GOOD,
}
CALLING = {
    "zip": BAD,
    "legacy": legacy([Counting()]),
    "bare pickle": pickle.dumps([Counting()], 5),
    "protocol 0": pickle.dumps(Counting(), 0),
    "result dropped": b"\x80\x02}" + CALL + b"0.",
    "result overwritten": b"\x80\x02}K\x01" + CALL + b"sK\x01Ns.",
    "held as bytes": stock_dumps({"inner": BAD}),
    "pickle held in a tuple": stock_dumps((1, bytearray(pickle.dumps(Counting(), 0)))),
    "_load_from_bytes": pickle.dumps([FromBytes(legacy(Counting()))]),
    "_load_from_bytes twice": stock_dumps(FromBytes(pickle.dumps(FromBytes(BAD)))),
    "second pickle": pickle.dumps({}) + pickle.dumps(Counting()),
    "second checkpoint": legacy({"w": torch.ones(2)}) + legacy(Counting()),
    "extra record": zipped([("archive/extra/notes", pickle.dumps(Counting()))], GOOD),
    "record in capitals": zipped([("archive/DATA.PKL", CALL + b".")], GOOD),
    "object array": stock_dumps(OBJECTS),
    "npy": written(np.save, OBJECTS),
    "npz": written(np.savez_compressed, a=np.ones(2), b=OBJECTS),
    "gzip": gzip.compress(BAD),
    "member": zipped([("a.pt", GOOD), ("deep/notes.txt", CALL + b".")]),
    "Stable-Baselines3": zipped([("policy.pth", GOOD), ("data", json.dumps({"f": SERIALIZED}))]),
    "member named as a storage": zipped([("a.pt", GOOD), ("a/data/0", BAD)]),
    "archive in archive": gzip.compress(tarred([("a.pt", GOOD), ("b", zipped([("c", BAD)]))])),
}
UNACCOUNTED = {
    "empty": b"",
    "text": b"no checkpoint",
    "truncated": GOOD[:-30],
    "two zips": BAD + GOOD,
    "junk after a pickle": pickle.dumps({}) + b"\xff junk",
    "unknown opcode": b"\x80\x02}\xff.",
    "other codec": b"\x80\x02}c_codecs\nencode\n(Va\nVrot13\ntR0.",
    "getattr": b"\x80\x02c__builtin__\ngetattr\n(ccollections\nOrderedDict\nVcopy\ntR.",
    "result called": b"\x80\x02cargparse\nNamespace\n)R)R.",
    "class modified": b"\x80\x02cargparse\nNamespace\n}b.",
    "opcode across frames": b"\x80\x04\x95\x02" + bytes(7) + b"\x8c\x02ab.",
    "hidden member": tarred([("a.pt", BAD), ("./a.pt", GOOD)]),
    "closed member": zipped([("a.pt", GOOD), ("more", b"7z\xbc\xaf\x27\x1c" + bytes(40))]),
    "nested too deeply": None,
}


def verdict(tmp_path, data, **options):
    (path := tmp_path / "file").write_bytes(data)
    return tk.verify(path, safe=True, **options)


@pytest.mark.parametrize(
    "dump",
    [stock_dumps, legacy, tk.dumps, pickle.dumps, lambda obj: gzip.compress(stock_dumps(obj))],
)
def test_ordinary_checkpoints_pass(tmp_path, dump):
    report = verdict(tmp_path, dump(ORDINARY))
    assert (report.ok, report.safe, report.problems) == (True, True, [])
    assert "Safe" in str(report)
    assert tk.verify(tmp_path / "file").safe is None


def test_arrays_of_numbers_pass(tmp_path):
    assert verdict(tmp_path, written(np.save, np.ones(2))).ok
    assert verdict(tmp_path, written(np.savez, a=np.ones(2), b=np.array([{}], object))).ok


@pytest.mark.parametrize("case", CALLING)
def test_a_call_is_found_wherever_it_is_until_it_is_allowed(tmp_path, case):
    report = verdict(tmp_path, CALLING[case])
    assert (report.ok, report.safe, report.status) == (False, False, "unsafe")
    assert NAME in str(report)
    assert verdict(tmp_path, CALLING[case], allow=[NAME]).safe
    assert not tk.verify(io.BytesIO(CALLING[case]), safe=True).ok


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("case", UNACCOUNTED)
def test_what_cannot_be_accounted_for_fails(tmp_path, case):
    if (data := UNACCOUNTED[case]) is None:
        data = GOOD
        for _ in range(9):
            data = zipped([("inner", data)])
    (tmp_path / "file").write_bytes(data)
    assert main(["verify", str(tmp_path / "file"), "--safe", "--allow", NAME]) == 1
    assert tk.verify(tmp_path / "file", safe=True).safe is False


def test_a_file_that_begins_as_safetensors_but_unpickles(tmp_path):
    # The header's length reads as a short string, which ends inside its padding.
    call = f"c{__name__}\ncount\n)R.".encode()
    entries = {"w": {"dtype": "U8", "shape": [len(call)], "data_offsets": [0, len(call)]}}
    text = json.dumps(entries).encode()
    length = ord("U") + 256 * 100
    second = b"T" + (length + 8 - 107).to_bytes(4, "little")  # a string up to the data
    header = bytearray(text.ljust(length))
    data = bytearray(length.to_bytes(8, "little") + header + call)
    assert verdict(tmp_path, bytes(data)).safe
    data[102:107] = second
    pickle.loads(data)
    assert CALLS.pop()
    assert NAME in str(verdict(tmp_path, bytes(data)))


def test_torchs_own_list_does_not_count(tmp_path):
    with torch.serialization.safe_globals([count]):
        assert not verdict(tmp_path, BAD).ok
    assert verdict(tmp_path, BAD, allow=[count]).ok
    with pytest.raises(tk.UsageError, match="without safe"):
        tk.verify(tmp_path / "file", allow=[count])


@pytest.mark.filterwarnings("ignore")
def test_code_in_a_file_fails(tmp_path):
    scripted = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(2))
    assert "TorchScript code" in str(verdict(tmp_path, scripted.save_to_buffer()))
    with torch.package.PackageExporter(tmp_path / "package.pt") as package:
        package.save_pickle("model", "model.pkl", {"epoch": 1})
    assert "torch.package" in str(tk.verify(tmp_path / "package.pt", safe=True))


def test_a_folder_is_judged_by_all_its_files(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "labels.txt").write_text("cat\ndog\nbird\n")
    (tmp_path / "modeling.py").write_text("import os\nimport torch\n")
    (tmp_path / "config.json").write_text("{}")
    assert tk.verify(tmp_path, safe=True).ok

    (tmp_path / "training_args.bin").write_bytes(BAD)
    np.save(tmp_path / "classes.npy", OBJECTS)
    report = tk.verify(tmp_path, safe=True)
    safe = {pathlib.Path(each.file).name: each.safe for each in report.files}
    assert safe == {"model.safetensors": True, "training_args.bin": False, "classes.npy": False}
    assert "2 unsafe" in str(report)
    assert tk.verify(tmp_path, safe=True, allow=NAME).ok
    (tmp_path / "gone").symlink_to("nowhere")
    assert not tk.verify(tmp_path, safe=True, allow=NAME).ok


def test_an_index_stands_for_its_shards(tmp_path):
    (tmp_path / "part").write_bytes(BAD)
    (index := tmp_path / "model.bin.index.json").write_text('{"weight_map": {"w": "part"}}')
    assert NAME in str(tk.verify(index, safe=True))
    assert tk.verify(index, safe=True, allow=NAME).ok


@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint(tmp_path):
    state = {"w": torch.ones(2), "v": torch.ones(3), "epoch": 1}
    dcp.save(state, checkpoint_id=tmp_path / "good")
    dcp.save({**state, "value": Counting()}, checkpoint_id=tmp_path / "bad")
    assert tk.verify(tmp_path / "good", safe=True).ok
    for named in ("bad", "bad/.metadata"):
        assert NAME in str(tk.verify(tmp_path / named, safe=True))
    index = tmp_path / "good" / ".metadata"
    index.write_bytes(index.read_bytes()[:-1] + CALL + b"0.")
    assert NAME in str(tk.verify(tmp_path / "good", safe=True))


@pytest.mark.parametrize("entry", corpus(lambda entry: entry["name"].endswith((".pt", ".pth"))))
def test_real_files_need_only_their_own_classes_allowed(entry):
    try:
        listed = tk.inspect(entry["file"])
    except tk.TensorkeepError:
        assert not tk.verify(entry["file"], safe=True).ok
        return
    report = tk.verify(entry["file"], safe=True, allow=listed.foreign_classes)
    assert report.safe == (listed.format != "torchscript")


def test_a_pickle_is_found_where_only_numbers_belong(tmp_path):
    (tmp_path / "a.pt").write_bytes(zipped([("archive/data/7", pickle.dumps(Counting()))], GOOD))
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "dcp")
    data = tmp_path / "dcp/__0_0.distcp"
    data.write_bytes((call := CALL + b".") + data.read_bytes()[len(call) :])
    for place in ("a.pt", "dcp"):
        report = tk.verify(tmp_path / place, safe=True)
        assert (report.safe, NAME in str(report)) == (False, True)


def test_the_files_in_our_own_archive_are_searched_when_it_lies_in_a_zip(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes.pkl").write_bytes(pickle.dumps(Counting()))
    tk.archive(tmp_path / "run", archive := io.BytesIO())
    file = io.BytesIO(zipped([("archive/extra/run", archive.getvalue())], GOOD))
    assert NAME in str(tk.verify(file, safe=True))


@pytest.mark.parametrize("wrap", [gzip.compress, lambda data: tarred([("a.pt", data)])])
def test_a_wrapper_that_is_cut_short_is_not_called_safe(wrap):
    data = wrap(stock_dumps({"w": torch.rand(5000)}))
    assert tk.verify(io.BytesIO(data), safe=True).safe
    assert tk.verify(io.BytesIO(data[: len(data) // 2]), safe=True).safe is False
