"""Both directions against the real libtorch, through libtorch_peer.cpp."""

import collections
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests import classes
from tests.support import ROOT, assert_same, needs_new_torch, stock_loads, storage_id

SOURCE = Path(__file__).with_name("libtorch_peer.cpp")
BASE = torch.arange(12.0)


@pytest.fixture(scope="module")
def peer():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("compiling against libtorch needs g++ on Linux")
    home = Path(torch.__file__).parent
    flags = [
        *("-std=c++20", "-O0", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"),
        *(f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-ltorch_cpu", "-lc10"),
    ]
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{flags}{torch.__version__}".encode())
    binary = ROOT / ".pytest_cache" / "libtorch" / digest.hexdigest()[:16]
    if not binary.exists():
        binary.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=binary.parent) as folder:
            subprocess.run(["g++", SOURCE, *flags, "-o", f"{folder}/peer"], check=True, timeout=600)
            os.replace(f"{folder}/peer", binary)

    def run(*args):
        done = subprocess.run([binary, *args], capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


def test_values_survive_a_trip_through_libtorch(peer, tmp_path):
    dtypes = "float64 float16 bfloat16 int64 int8 uint8 bool complex64".split()  # noqa: SIM905
    scales = (torch.tensor([0.5, 1]), torch.tensor([0, 1]), 0, torch.qint8)
    ragged = torch.ones(1601, dtype=torch.uint8).untyped_storage()
    values = {
        "numbers": [0, 40_000, 2**31, 2**63 - 1, -(2**63), 0.5, True, None, 1 + 2j, "", "é\0"],
        "tuples": [tuple(range(size)) for size in (0, 1, 2, 3, 4, 3000)],
        "long": [list(range(3000)), dict.fromkeys(range(1500), 1.0)],
        "keys": {2: 1, 0.5: 1, True: 1, "a": 1, 1j: 1},
        "devices": [torch.device("cpu"), torch.device("cuda", 1)],
        "dtypes": [BASE.to(getattr(torch, name)) for name in dtypes],
        "many": [torch.full((2,), float(number)) for number in range(300)],
        "shapes": [torch.tensor(1), torch.empty(0, 3), torch.ones(1).expand(4), BASE[1::5]],
        "conj": torch.tensor([1 + 2j]).conj(),
        "ragged": torch.empty(0).set_(ragged, 0, (400,), (1,)),
        "quantized": [
            torch.quantize_per_tensor(BASE, 0.5, 1, torch.quint8),
            torch.quantize_per_channel(BASE.view(2, 6), *scales),
        ],
    }
    tk.save(values, tmp_path / "f", target="libtorch")
    assert peer("echo", tmp_path / "f")[0].startswith("ok")
    assert_same(tk.load(tmp_path / "f.echo"), values)


def test_a_state_dict_loads_there_with_its_sharing(peer, tmp_path):
    net = classes.Net()
    state = net.state_dict()
    torch.save(state, tmp_path / "stock")
    with pytest.warns(tk.TensorkeepWarning, match="`_metadata`"):
        tk.save(state, tmp_path / "ours", target="libtorch")
    stock, ours = peer("echo", tmp_path / "stock", tmp_path / "ours")
    assert stock.startswith("error")
    assert {"head.weight=embed.weight", "body.0.bias=body.0.bias"} <= set(ours.split())
    assert_same(tk.load(tmp_path / "ours.echo"), dict(state))
    assert_same(torch.load(tmp_path / "ours"), dict(state))
    assert type(state) is collections.OrderedDict


def test_we_read_what_libtorch_writes(peer, tmp_path):
    peer("write", tmp_path / "f")
    got, base = tk.load(tmp_path / "f", weights_only=True), BASE.view(3, 4)
    want = {"base": base, "row": base[1], "tensors": [base.t(), base.bfloat16()]}
    want |= {"ints": [1, 2**40], "doubles": [0.5], "bools": [True, False], "pair": ("text", None)}
    assert_same(got, want)
    assert storage_id(got["base"]) == storage_id(got["row"]) == storage_id(got["tensors"][0])


REFUSED = {
    "is bytes": b"x",
    "is a set": {1},
    "is an integer beyond 64 bits": 2**63,
    "is torch.float32": torch.float32,
    "is a torch.Size": torch.Size([1]),
    "is a numpy value": np.ones(1),
    "is a tests.classes.Config": classes.Config(),
    "is a tests.classes.Tagged": torch.ones(1).as_subclass(classes.Tagged),
    "is a meta tensor": torch.ones(1, device="meta"),
    "is a sparse_coo tensor": BASE.to_sparse(),
    "has the dtype uint16": BASE.to(torch.uint16),
    "has the dtype quint4x2": torch.quantize_per_tensor(BASE, 1.0, 0, torch.quint4x2),
    "views as int32 a storage also used as float32": BASE.view(torch.int32),
    "has a key of type NoneType": {None: 1},
    "has a key of type tuple": {(1, 2): 1},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_it_cannot_read_is_refused_by_path(cause, tmp_path):
    obj = {"fine": BASE, "in": {"bad": REFUSED[cause]}}
    with pytest.raises(tk.UnsavableError, match=f"'in.bad' {cause}"):
        tk.save(obj, tmp_path / "f", target="libtorch")
    assert not list(tmp_path.iterdir())
    assert stock_loads(tk.dumps(obj, target="libtorch", drop="in.bad"))["in"] == {}


@needs_new_torch
def test_libtorch_does_fail_on_each_refused_value(peer, tmp_path):
    paths = [tmp_path / str(number) for number in range(len(REFUSED))]
    for path, value in zip(paths, REFUSED.values(), strict=True):
        tk.save([BASE, value], path)
    assert [line.split()[0] for line in peer("echo", *paths)] == ["error"] * len(paths)


def test_cycles_are_refused_and_sharing_is_not():
    left, right = [], []
    left.append(right)
    assert stock_loads(tk.dumps([left, right], target="libtorch")) == [[[]], []]
    right.append((left,))
    with pytest.raises(tk.UnsavableError, match="'0' contains itself"):
        tk.dumps([left, right], target="libtorch")


def test_attributes_are_not_lost(peer, tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.note = {"any thing"}
    with pytest.raises(tk.UnsavableError, match="'w' would lose its attributes 'note'"):
        tk.save({"w": weight}, tmp_path / "f", target="libtorch")
    del weight.note
    tk.save({"w": weight}, tmp_path / "f", target="libtorch")
    assert peer("echo", tmp_path / "f") == ["ok w=w"]
    assert tk.load(tmp_path / "f.echo")["w"].requires_grad
