"""Real files, against the digests that an independent reader found in them."""

import json
import warnings
from hashlib import sha256

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.formats.digests import digest, load_quietly, reachable, through_numpy, through_open
from tests.support import CORPUS, IS_OLD_TORCH, assert_same, bits, corpus, needs_corpus, run_python


def is_single(entry):
    return entry["format"] != "dcp"


def wanted(entry):
    return set(entry["tensors"] or ())


def pickled_arrays(values):
    """The manifest leaves these out."""
    return {digest(value) for value in values if isinstance(value, np.ndarray) and value.size}


def torch_digest(tensor):
    dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
    return f"{dtype}[{shape}]:{sha256(bits(tensor)).hexdigest()[:16]}"


@pytest.mark.parametrize("entry", corpus(is_single))
def test_every_way_of_reading_yields_the_digests(entry):
    with tk.open(entry["file"]) as checkpoint:
        assert checkpoint.format == entry["format"].partition("-")[0]
    # Equality, since finding too much is the only way to misread a file that has no tensors.
    values = reachable(load_quietly(entry["file"], map_location="cpu"))
    assert wanted(entry) | pickled_arrays(values) == through_open(entry["file"])
    assert wanted(entry) <= through_numpy(entry["file"])
    dense = [v for v in values if torch.is_tensor(v) and v.numel() and not v.is_quantized]
    assert wanted(entry) == set(map(torch_digest, dense))


@pytest.mark.parametrize("entry", corpus(lambda e: is_single(e) and e["stock_loads_safely"]))
def test_what_stock_loads_safely_is_the_same(entry):
    if IS_OLD_TORCH and entry["format"] == "safetensors":
        pytest.skip("this version of torch does not read safetensors")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # stock's, about protocols and typed storages
        want = torch.load(entry["file"], map_location="cpu", weights_only=True)
    got = tk.load(entry["file"], map_location="cpu", weights_only=True)
    if entry["format"] == "safetensors":  # the library's order is not the file's
        got, want = dict(sorted(got.items())), dict(sorted(want.items()))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        assert_same(got, want)


@needs_corpus
def test_the_digests_need_no_torch():
    entries = [entry.values[0] for entry in corpus(is_single)]
    code = """
        import json, sys
        from tests.formats.digests import block_torch, through_numpy, through_open

        block_torch()
        for path in sys.argv[1:]:
            print(json.dumps(list(through_open(path) & through_numpy(path))))
    """
    lines = run_python(code, *(CORPUS / entry["name"] for entry in entries)).splitlines()
    for entry, line in zip(entries, lines, strict=True):
        assert wanted(entry) <= set(json.loads(line)), entry["name"]
