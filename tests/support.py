"""What many tests share: stock torch as the oracle, the corpus, and fresh processes."""

import hashlib
import io
import json
import math
import os
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CORPUS = Path(os.environ.get("TENSORKEEP_CORPUS", ROOT.parent / "shared" / "corpus"))
needs_corpus = pytest.mark.skipif(
    not CORPUS.is_dir(), reason="the corpus of real files is absent; set TENSORKEEP_CORPUS"
)
STACKS = CORPUS.parent / "stacks"
needs_stacks = pytest.mark.skipif(
    not STACKS.is_dir(), reason="the files of training stacks are absent; set TENSORKEEP_CORPUS"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
needs_posix = pytest.mark.skipif(
    os.name != "posix", reason="it needs POSIX: fork, signals, pipes, modes or symlinks"
)
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's /proc or limits")
IS_OLD_TORCH = torch.__version__ < "2.13"
needs_new_torch = pytest.mark.skipif(IS_OLD_TORCH, reason="stock does this only in newer versions")


def corpus(keep=lambda entry: True):
    """Manifest entries as test parameters, each with its file under "file"."""
    if not CORPUS.is_dir():
        return [pytest.param(None, marks=needs_corpus)]
    entries = json.loads((CORPUS / "manifest.json").read_text())
    return [
        pytest.param({**entry, "file": CORPUS / entry["name"]}, id=entry["name"])
        for entry in entries
        if keep(entry)
    ]


def digest(dtype, array):
    """As the corpus's manifest spells a tensor."""
    shape = ",".join(map(str, array.shape))
    return f"{dtype}[{shape}]:{hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def stock_dumps(obj, **options):
    buffer = io.BytesIO()
    torch.save(obj, buffer, **options)
    return buffer.getvalue()


def stock_loads(data, **options):
    return torch.load(io.BytesIO(data), **{"weights_only": True, **options})


def torchfile_load(path, **options):
    """An independent reader of Torch7, told that a long has 8 bytes, which on Windows it lacks."""
    import torchfile

    torchfile.xrange = range  # that option still uses Python 2's name
    return torchfile.load(path, force_8bytes_long=True, **options)


class Printed(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments):
    """Run a command in this process."""
    from tensorkeep.cli.main import main

    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="\n") for _ in range(2))
    with redirect_stdout(out), redirect_stderr(err):
        status = main(list(map(str, arguments)))
    return Printed(status, *(each.detach().getvalue().decode() for each in (out, err)))


def run_python(code, *args, env=None):
    """Run `code` in a fresh process and return what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    paths = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    environment = {**os.environ, "PYTHONPATH": paths, **(env or {})}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


def storage_id(tensor):
    return tensor.untyped_storage()._cdata


def bits(tensor):
    """The bytes of a strided tensor's values, so that NaNs and signed zeros compare too."""
    plain = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
    size = plain.element_size()
    raw = torch.empty(0, dtype=torch.uint8).set_(
        plain.untyped_storage(),
        plain.storage_offset() * size,
        (*plain.shape, size),
        (*(stride * size for stride in plain.stride()), 1),
    )
    return raw.clone().numpy().tobytes()


def assert_same(got, want, path="", seen=None):
    """Equal in type, structure and every bit, through cycles and objects' attributes."""
    seen = {} if seen is None else seen
    if (id(got), id(want)) in seen:
        return
    seen[id(got), id(want)] = (got, want)
    assert type(got) is type(want), f"{path}: {type(got)} is not {type(want)}"
    if isinstance(want, torch.Tensor):
        _assert_same_tensor(got, want, path)
    elif isinstance(want, torch.TypedStorage):
        assert (got.dtype, got.untyped().tolist()) == (want.dtype, want.untyped().tolist()), path
        return
    elif isinstance(want, np.ndarray) and want.dtype.hasobject:
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        assert_same(got.tolist(), want.tolist(), path, seen)
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        assert got.tobytes() == want.tobytes() or (got == want).all(), path
    elif isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()), path, seen)
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), path
        for index, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, f"{path}.{index}", seen)
    elif callable(want) and not isinstance(want, torch.nn.Module):
        assert got == want, path
        return
    elif not hasattr(want, "__dict__") or isinstance(want, str):
        assert got == want or (math.isnan(got) and math.isnan(want)), path
    if hasattr(want, "__dict__"):
        assert_same(vars(got), vars(want), f"{path}.__dict__", seen)


def _assert_same_tensor(got, want, path):
    for fact in ("dtype", "layout", "device", "requires_grad", "is_nested"):
        assert getattr(got, fact) == getattr(want, fact), f"{path}: {fact}"
    if want.is_nested:
        assert_same([*got.detach().unbind()], [*want.detach().unbind()], path)
        return
    assert got.shape == want.shape, path
    if want.is_quantized:
        assert got.qscheme() == want.qscheme(), path
        assert torch.equal(got.dequantize(), want.dequantize()), path
    elif want.layout != torch.strided:
        assert bits(got.to_dense()) == bits(want.to_dense()), path
    elif not want.is_meta:
        assert (got.is_conj(), got.is_neg()) == (want.is_conj(), want.is_neg()), path
        assert bits(got) == bits(want), path


class CountingFile(io.BytesIO):
    """Counts the bytes that are read from it."""

    count = 0

    def read(self, size=-1):
        data = super().read(size)
        self.count += len(data)
        return data

    def readinto(self, buffer):
        size = super().readinto(buffer)
        self.count += size
        return size
