"""`arrays="records"` stores large numpy arrays as tensors are stored."""

import io
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import tensorkeep as tk

BASE = np.random.default_rng(0).random((400, 400)) * 100
RECORDS = {
    **{name: BASE.astype(name) for name in ("f2", "f8", "i1", "u2", "u8", "c8", "?")},
    "fortran": np.asfortranarray(BASE),
    "gaps": BASE[::-2, 1::2],
    "repeats": np.broadcast_to(BASE[0], (50, 400)),
}
PICKLED = {
    "small": BASE[0],
    "empty": BASE[:0],
    "text": BASE[:20].astype("U3"),
    "times": BASE[:30].astype("i8").astype("M8[s]"),
    "big-endian": BASE[:30].astype(">f8"),
}


@pytest.fixture
def path(tmp_path):
    tk.save({"x": BASE, "w": torch.ones(2)}, tmp_path / "a.pt", arrays="records")
    return tmp_path / "a.pt"


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("load", [tk.load, lambda f: torch.load(f, weights_only=False)])
def test_arrays_come_back_as_they_do_from_a_pickle(load, protocol):
    arrays = RECORDS | PICKLED | {"again": RECORDS["f8"]}
    data = tk.dumps(arrays, arrays="records", pickle_protocol=protocol)
    names = zipfile.ZipFile(io.BytesIO(data)).namelist()
    assert sum("/data/" in name for name in names) == len(RECORDS)
    loaded, usual = load(io.BytesIO(data)), load(io.BytesIO(tk.dumps(arrays)))
    for name, array in loaded.items():
        assert type(array) is np.ndarray
        assert array.flags.writeable
        assert array.flags.fnc == usual[name].flags.fnc
        np.testing.assert_array_equal(array, usual[name], strict=True)
    assert loaded["again"] is loaded["f8"]


def test_stock_loads_it_without_tensorkeep(path):
    code = (
        "import sys; sys.modules['tensorkeep'] = None; import torch;"
        "x = torch.load(sys.argv[1], 'cpu', weights_only=False)['x']; print(type(x), x[3, 4])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert printed.strip() == f"{np.ndarray} {BASE[3, 4]}"


def test_it_takes_its_own_size_and_is_not_copied(path):
    assert path.stat().st_size < BASE.nbytes + 2000
    large = np.ones(4 << 20)
    tracemalloc.start()
    tk.save(large, path, arrays="records")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large.nbytes / 4


@pytest.mark.parametrize(
    "options", [{"weights_only": True}, {"mmap": True}, {"framework": "numpy"}]
)
def test_it_loads_safely_in_every_way(path, options):
    np.testing.assert_array_equal(tk.load(path, **options)["x"], BASE, strict=True)


def test_it_is_lazy(path):
    with tk.open(path) as checkpoint:
        assert isinstance(checkpoint.tree["x"], tk.LazyTensor)
        np.testing.assert_array_equal(checkpoint.tree["x"][7].numpy(), BASE[7])


@pytest.mark.parametrize("rewrite", ["shrink", "convert"])
def test_a_rewritten_file_keeps_it_in_a_record(path, rewrite):
    getattr(tk, rewrite)(path, new := path.with_name("b.pt"))
    assert new.stat().st_size < BASE.nbytes + 2000
    assert type(torch.load(new, weights_only=False)["x"]) is np.ndarray


def test_it_verifies_as_safe(path):
    assert tk.verify(path, safe=True).ok


@pytest.mark.parametrize("other", [getattr, torch.Tensor.share_memory_])
def test_no_other_use_of_getattr_passes_as_safe_beside_it(path, other):
    tk.save({"x": BASE, "other": other}, path, arrays="records")
    assert "builtins.getattr" in str(tk.verify(path, safe=True))


def test_explain_names_the_waste_of_a_pickle_and_the_fix(path):
    assert not tk.explain(path).findings
    size = path.stat().st_size
    torch.save({"x": BASE, "w": torch.ones(2)}, path)
    (found,) = (each for each in tk.explain(path).findings if each.kind == "array_text")
    assert found.bytes == pytest.approx(path.stat().st_size - size, rel=0.05)
    assert 'arrays="records"' in found.fix


@pytest.mark.parametrize(
    "options", [{"arrays": "zip"}, {"arrays": "records", "_use_new_zipfile_serialization": False}]
)
def test_what_cannot_be_done_is_refused(options):
    with pytest.raises(tk.UsageError, match="arrays"):
        tk.dumps(BASE, **options)
