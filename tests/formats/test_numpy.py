"""`.npy` and `.npz` files, with numpy as the oracle."""

import io
import os
import pickle
import random

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import tensorkeep as tk
from tests.formats.arrays import CUBE, OTHERS, TENSORS, written
from tests.formats.fixtures import tarred, zipped
from tests.support import STACKS, CountingFile, assert_same, run_python, stock_dumps

both_kinds = pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])


@pytest.mark.parametrize("name", [*TENSORS, *OTHERS])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_npy_file_loads_and_is_written_back(name, tmp_path):
    want = (TENSORS | OTHERS)[name]
    np.save(tmp_path / "a.npy", want)
    assert len(tk.inspect(tmp_path / "a.npy").tensors) == (name in TENSORS)
    tk.shrink(tmp_path / "a.npy", tmp_path / "b.npy")
    loaded = (tk.load(tmp_path / "a.npy", mmap=mapped) for mapped in (False, True))
    for got in (*loaded, np.load(tmp_path / "b.npy", allow_pickle=True)):
        assert_same(got, want)
        assert (got.flags.f_contiguous, got.flags.writeable) == (want.flags.f_contiguous, True)


@both_kinds
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_npz_file_through_every_command(savez, tmp_path):
    savez(source := tmp_path / "a.npz", **TENSORS, **OTHERS)
    assert_same(tk.load(source), TENSORS | OTHERS)
    assert [each.path for each in tk.inspect(source).tensors] == list(TENSORS)
    assert tk.verify(source).ok
    assert tk.explain(source).findings == []
    tk.edit(source, tmp_path / "b.npz", drop="plain", rename={"text": "words"})
    with np.load(tmp_path / "b.npz", allow_pickle=True) as edited:
        assert_same(edited["words"], OTHERS["text"])
        assert_same(edited["big_endian"], TENSORS["big_endian"])
        assert "plain" not in edited
    tk.shrink(source, tmp_path / "same.pt")
    assert_same(torch.load(tmp_path / "same.pt", weights_only=False), TENSORS | OTHERS)
    report = tk.convert(source, tmp_path / "c.safetensors")
    assert [each.path for each in report.left_out] == list(OTHERS)
    got = safetensors.numpy.load_file(tmp_path / "c.safetensors")
    assert all(np.array_equal(got[name], want) for name, want in TENSORS.items())


def test_weights_in_a_npz_file_reach_a_model(tmp_path):
    model, other = nn.Linear(3, 2), nn.Linear(3, 2)
    np.savez(source := tmp_path / "a.npz", **model.state_dict())
    tk.load_into(other, source)
    tk.convert(source, tmp_path / "a.pt")
    tk.average([source, source], tmp_path / "mean.pt")
    for got in (other.state_dict(), *(torch.load(tmp_path / name) for name in ("a.pt", "mean.pt"))):
        assert_same(dict(got), dict(model.state_dict()))
    tk.shrink(source, tmp_path / "half.npz", dtype="float16")
    assert_same(tk.load(tmp_path / "half.npz")["bias"], model.bias.detach().half().numpy())
    with pytest.raises(tk.UnsavableError, match="cannot hold arrays of bfloat16"):
        tk.shrink(source, tmp_path / "no.npz", dtype="bfloat16")


@both_kinds
def test_opening_reads_headers_and_a_row_only_its_array(savez):
    large = np.random.default_rng(0).random((300, 1000))
    file = CountingFile(written(savez, large=large, small=CUBE))
    with tk.open(file) as checkpoint:
        assert_same(checkpoint.tree["small"][1].numpy(), CUBE[1])
    assert file.count < large.nbytes // 10


@both_kinds
def test_damage_is_blamed_on_its_array_and_the_rest_is_recovered(savez, tmp_path):
    noise = np.random.default_rng(0).random(1000)
    data = bytearray(written(savez, bad=noise, good=CUBE))
    data[4000] ^= 1
    (source := tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(tk.CorruptError, match="'bad'"):
        tk.load(source)
    assert not tk.verify(source).ok
    for name in ("b.npz", "b.pt"):
        assert [each.path for each in tk.recover(source, tmp_path / name).lost] == ["bad"]
        assert_same(tk.load(tmp_path / name)["good"], CUBE)
    with np.load(tmp_path / "b.npz") as recovered:
        assert_same(recovered["good"], CUBE)


@pytest.mark.parametrize("weights_only", [None, False])
@pytest.mark.parametrize("save", [np.save, np.savez])
def test_the_code_in_an_array_of_objects_never_runs(save, weights_only, tmp_path):
    making = type("Making", (), {"__reduce__": lambda _: (os.mkdir, (str(tmp_path / "ran"),))})
    data = written(save, np.array([making()], object))
    with pytest.warns(tk.OpaqueWarning, match="mkdir"):
        tk.loads(data, weights_only=weights_only)
    assert "mkdir" in str(tk.inspect(io.BytesIO(data)))
    assert not (tmp_path / "ran").exists()


def test_a_dict_in_a_npy_file_has_its_own_names(tmp_path):
    np.save(tmp_path / "a.npy", {"conv": {"kernel": CUBE}})
    tk.convert(tmp_path / "a.npy", tmp_path / "a.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "a.safetensors"), {"conv.kernel": CUBE})


def test_arrays_follow_one_another_in_a_stream():
    stream = io.BytesIO(b"".join(written(np.save, each) for each in (OTHERS["objects"], CUBE)))
    assert_same([tk.load(stream), tk.load(stream)], [OTHERS["objects"], CUBE])


def test_a_header_of_python_2():
    data = written(np.save, CUBE).replace(b"(2, 3, 4), }   ", b"(2L, 3L, 4L), }")
    assert_same(tk.loads(data), CUBE)


@pytest.mark.parametrize("name", ["plain", "text", "records", "objects"])
@pytest.mark.filterwarnings("ignore:Stored array in format 3.0", "ignore::tensorkeep.OpaqueWarning")
def test_a_damaged_npy_file_raises_only_our_errors(name):
    data, dice = written(np.save, (TENSORS | OTHERS)[name]), random.Random(0)
    for size in range(1, len(data), 7):
        with pytest.raises(tk.TensorkeepError):
            tk.loads(data[:size])
    refused = 0
    for _ in range(200):
        damaged = bytearray(data)
        damaged[dice.randrange(100)] ^= 1 << dice.randrange(8)
        try:
            tk.loads(damaged)
        except tk.TensorkeepError:
            refused += 1
    assert refused > 100


def test_arrays_beside_a_checkpoint_do_not_make_an_archive_ambiguous():
    members = {"mean.npy": written(np.save, CUBE), "stats.pkl": pickle.dumps({"std": CUBE})}
    for pack in (tarred, zipped):
        assert list(tk.loads(pack(members | {"m.pt": stock_dumps({"w": torch.ones(1)})}))) == ["w"]


def test_inspect_needs_no_numpy(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", **TENSORS, text=OTHERS["text"])
    code = "import sys, tensorkeep as tk; print(tk.inspect(sys.argv[1]), 'numpy' in sys.modules)"
    listing = run_python(code, tmp_path / "a.npz")
    assert "<U2[1, 2]" in listing
    assert listing.split()[-1] == "False"


@pytest.mark.skipif(not STACKS.is_dir(), reason="the real files of training stacks are absent")
def test_real_files(tmp_path):
    want = {"rvc-mute.npy": {"tensor": np.load(STACKS / "rvc-mute.npy")}}
    with np.load(STACKS / "imitation-rollouts.npz") as rollouts:
        want["imitation-rollouts.npz"] = {k: rollouts[k] for k in sorted(rollouts) if k != "infos"}
    for name, arrays in want.items():
        assert len(tk.inspect(STACKS / name).tensors) == len(arrays)
        tk.convert(STACKS / name, out := tmp_path / f"{name}.safetensors")
        assert_same(dict(sorted(safetensors.numpy.load_file(out).items())), arrays)
    tk.convert(STACKS / "mlflow-simple.pth", tmp_path / "mlflow.pt")
    assert list(torch.load(tmp_path / "mlflow.pt")) == ["linear.weight", "linear.bias"]
