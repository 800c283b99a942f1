"""Each public behaviour of torch.serialization, run through stock and then through the patch."""

import contextlib
import inspect
import io
import mmap
import os
import pickle
import sys
import threading
import zipfile

import dill
import pytest
import torch
from torch import serialization
from torch._subclasses import FakeTensorMode

import tensorkeep as tk
from tests import classes
from tests.support import assert_same, needs_new_torch, needs_posix, stock_dumps, storage_id

STOCK_SAVE, STOCK_LOAD = torch.save, torch.load

LOCAL_OBJECT_ERROR = pickle.PicklingError if sys.version_info >= (3, 14) else AttributeError


@pytest.fixture(params=["stock", "patched"])
def either(request):
    """A test that takes this must hold for both, which makes stock its oracle."""
    with tk.patch() if request.param == "patched" else contextlib.nullcontext():
        yield


@pytest.fixture
def config():
    return pytest.importorskip("torch.utils.serialization", reason="torch 2.6 has no config").config


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@pytest.fixture
def registry():
    before = list(serialization._package_registry)
    yield
    serialization._package_registry[:] = before


@pytest.fixture
def cuda_file(path, registry):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serialization, "location_tag", lambda _: "cuda:1")
        base = torch.arange(6.0)
        STOCK_SAVE([base, base[2:]], path)
    return path


def test_the_patch_nests_and_is_undone():
    outer = tk.patch()
    with tk.patch():
        assert torch.save is serialization.save is not STOCK_SAVE
    assert torch.load is serialization.load is not STOCK_LOAD
    assert "weights_only" in inspect.signature(torch.load).parameters
    torch.save(torch.rand(10**5)[:1], buffer := io.BytesIO())
    outer.undo()
    outer.undo()
    assert (torch.save, torch.load, serialization.load) == (STOCK_SAVE, STOCK_LOAD, STOCK_LOAD)
    assert buffer.tell() < 2000


@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        ("cpu", "cpu"),
        (torch.device("cpu"), "cpu"),
        ({"cuda:1": "cpu"}, "cpu"),
        (lambda storage, location: storage, "cpu"),
        ("meta", "meta"),
        (torch.device("meta"), "meta"),
        ({"cuda:1": "meta"}, "meta"),
    ],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_map_location(either, cuda_file, map_location, device, mapped):
    whole, tail = torch.load(cuda_file, map_location, mmap=mapped)
    assert (whole.device.type, tail.storage_offset()) == (device, 2)
    if device == "cpu":
        assert tail.tolist() == [2, 3, 4, 5]
        assert storage_id(whole) == storage_id(tail)


def test_a_callable_sees_each_storage_once_with_its_bytes(either, cuda_file):
    seen = []
    torch.load(cuda_file, lambda s, tag: seen.append((type(s), s.tolist()[4:8], tag)) or s)
    assert seen == [(torch.UntypedStorage, [0, 0, 128, 63], "cuda:1")]


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the device exists")
@pytest.mark.parametrize("map_location", [None, {"cuda:0": "cpu"}, lambda *_: None])
def test_a_missing_device_says_to_pass_map_location(either, cuda_file, map_location):
    with pytest.raises(RuntimeError, match="map_location"):
        torch.load(cuda_file, map_location)


@needs_new_torch
def test_meta_storages_know_their_offset(either, path):
    torch.save([torch.ones(3), torch.full((3,), 7, dtype=torch.uint8)], path)
    offset = torch.load(path, "meta")[1].untyped_storage()._checkpoint_offset
    assert path.read_bytes()[offset : offset + 3] == b"\7\7\7"


def test_register_package(either, path, registry):
    seen = []
    serialization.register_package(1, lambda _: "tape", lambda s, tag: seen.append(tag) or s)
    torch.save(torch.ones(2), path)
    assert torch.load(path).tolist() == [1, 1]
    assert seen == ["tape"]


def test_the_default_device_does_not_apply(either, path):
    torch.save(torch.ones(2), path)
    with torch.device("meta"):
        assert torch.load(path).tolist() == [1, 1]


def test_safe_globals(either, path):
    torch.save(classes.Config(), path)
    with pytest.raises(pickle.UnpicklingError, match="Config"):
        torch.load(path)
    with serialization.safe_globals([classes.Config]):
        assert torch.load(path) == classes.Config()
    serialization.add_safe_globals([entry := (classes.Mapping, "tests.classes.Config")])
    try:
        assert torch.load(path).lr == 0.1
    finally:
        with serialization.safe_globals([entry]):
            pass
    assert torch.load(path, weights_only=False) == classes.Config()
    assert serialization.get_unsafe_globals_in_checkpoint(path) == ["tests.classes.Config"]


def test_forcing_variables(either, path, monkeypatch):
    torch.save(classes.Config(), path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "yes")
    with pytest.warns(UserWarning, match="forcing weights_only=False"):
        assert torch.load(path) == classes.Config()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(RuntimeError, match="TORCH_FORCE"):
        torch.load(path)
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=False)


@needs_posix
def test_mmap_settings(either, config, path):
    torch.save(torch.zeros(4), path)
    torch.load(path, mmap=True).add_(1)
    assert STOCK_LOAD(path).tolist() == [0] * 4
    with config.patch({"load.mmap": True}), serialization.set_default_mmap_options(mmap.MAP_SHARED):
        torch.load(path).add_(1)
    assert STOCK_LOAD(path).tolist() == [1] * 4
    with pytest.raises(ValueError, match="file path"):
        torch.load(io.BytesIO(path.read_bytes()), mmap=True)


def test_computed_offsets_and_alignment(either, config, path):
    tensors = [torch.rand(count) for count in range(1, 20)]
    with config.patch({"save.storage_alignment": 4096}):
        torch.save(tensors, path)
    with config.patch({"load.calculate_storage_offsets": True}):
        loaded = STOCK_LOAD(path, mmap=True)
    assert_same(loaded, tensors)
    assert {tensor.data_ptr() % 4096 for tensor in loaded} == {0}


def test_checksums_switched_off(either, config, path):
    with config.patch({"save.compute_crc32": False}):
        for save in (torch.save, STOCK_SAVE):
            save(torch.ones(2), path)
            assert torch.load(path).tolist() == [1, 1]


def test_default_endianness_applies_without_a_record(either, config, path):
    tk.save(torch.tensor([1], dtype=torch.int16), path, _disable_byteorder_record=True)
    assert not any("byteorder" in name for name in zipfile.ZipFile(path).namelist())
    assert torch.load(path).item() == 1
    with config.patch({"load.endianness": serialization.LoadEndianness.BIG}):
        assert torch.load(path).item() == 256


def test_a_file_object_at_an_offset(either):
    buffer = io.BytesIO(b"header")
    buffer.seek(6)
    torch.save(torch.ones(2), buffer)
    buffer.seek(6)
    assert torch.load(buffer).tolist() == [1, 1]
    assert not buffer.closed


def test_a_file_object_that_only_writes(either):
    class Collector:
        def __init__(self):
            self.pieces = []

        def write(self, data):
            self.pieces.append(bytes(data))

        def flush(self):
            pass

    torch.save(torch.ones(2), collector := Collector())
    assert STOCK_LOAD(io.BytesIO(b"".join(collector.pieces))).tolist() == [1, 1]


def test_several_objects_in_one_legacy_stream(either, path):
    with path.open("wb") as file:
        for value in (1, 2):
            torch.save(torch.tensor(value), file, _use_new_zipfile_serialization=False)
        pickle.dump("end", file)
    with path.open("rb") as file:
        assert [torch.load(file).item(), torch.load(file).item()] == [1, 2]
        assert pickle.load(file) == "end"
        with pytest.raises(EOFError):
            torch.load(file)


def test_exception_types(either, path):
    with pytest.raises(FileNotFoundError):
        torch.load(path)
    with pytest.raises(AttributeError, match="write"):
        torch.save(1, object())
    with pytest.raises(LOCAL_OBJECT_ERROR):
        torch.save(lambda: 0, io.BytesIO())
    with pytest.raises(TypeError, match="lock"):
        torch.save(threading.Lock(), io.BytesIO())
    with pytest.raises(RuntimeError, match="pickle_module"):
        torch.load(io.BytesIO(stock_dumps(1)), pickle_module=pickle, weights_only=True)
    with pytest.raises(RuntimeError):
        torch.load(io.BytesIO(stock_dumps(torch.ones(9))[:-30]))
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(b"<html>not found</html>"))
    data = stock_dumps(classes.Config()).replace(b"tests.classes", b"tests.missing")
    with zipfile.ZipFile(path, "w") as copy:
        copy.writestr("a/version", "3")
        copy.writestr("a/data.pkl", data[data.index(b"\x80\x02c") :].split(b"PK")[0])
    with pytest.raises(ModuleNotFoundError):
        torch.load(path, weights_only=False)


def test_dill(either, path):
    torch.save({"double": lambda x: 2 * x}, path, pickle_module=dill)
    assert torch.load(path, pickle_module=dill)["double"](2) == 4
    assert torch.load(path, weights_only=False)["double"](3) == 6
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path)


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_protocols(either, path, protocol, zipped):
    obj = {"w": torch.rand(3), "b": b"\xff", "s": {1}}
    torch.save(obj, path, pickle, protocol, zipped)
    assert zipfile.is_zipfile(path) == zipped
    for load in (torch.load, STOCK_LOAD):
        assert_same(load(path, weights_only=False), obj)


@needs_new_torch
def test_skip_data(either, path):
    with serialization.skip_data():
        torch.save({"w": torch.ones(5000)}, path)
        assert torch.load(path)["w"].shape == (5000,)
    assert not torch.load(path)["w"].any()


def test_fake_tensors(either, path):
    STOCK_SAVE({"w": torch.ones(3)}, path)
    with FakeTensorMode():
        assert type(torch.load(path)["w"]).__name__ == "FakeTensor"
        fake = torch.empty(4)
    with serialization.skip_data(materialize_fake_tensors=True):
        torch.save(fake, path)
    assert torch.load(path).tolist() == [0] * 4


@pytest.mark.filterwarnings("ignore:'torch.load' received a zip file")
def test_trusted_torchscript_runs(either, path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(path))
    assert torch.load(path, weights_only=False)(torch.tensor([-1.0])).item() == 0
    with pytest.raises((RuntimeError, pickle.UnpicklingError)):
        torch.load(path)


def test_plain_pickling_of_tensors_goes_through_save_and_load(either):
    assert pickle.loads(pickle.dumps(torch.arange(3))).tolist() == [0, 1, 2]


@needs_new_torch
def test_what_stock_is_handed_runs_no_more_than_was_allowed(path):
    STOCK_SAVE(classes.Config(), path)
    with serialization.skip_data():
        with pytest.raises(pickle.UnpicklingError):
            tk.load(path)
        assert tk.load(path, allow=[classes.Config]) == classes.Config()


def test_what_stock_is_handed_is_still_atomic(path):
    tk.save(1, path)
    with pytest.raises(LOCAL_OBJECT_ERROR):
        tk.save([torch.ones(3), lambda: 0], path, _use_new_zipfile_serialization=False)
    assert (tk.load(path), os.listdir(path.parent)) == (1, [path.name])
