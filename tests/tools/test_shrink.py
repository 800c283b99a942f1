import copy
import gzip
import io
import os
import pickle
import zipfile
from functools import partial

import pytest
import safetensors
import safetensors.torch
import torch

import tensorkeep as tk
from tensorkeep.core.tensors.dtypes import DTYPES
from tensorkeep.core.tensors.storage import MemoryStorage
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Call, Global
from tensorkeep.files.sinks import StreamSink
from tensorkeep.interop.t7_writer import T7File
from tensorkeep.tools.write import destination as drafts
from tests.classes import Colour, Config, Net, Pair
from tests.formats.fixtures import ARRAYS, FIXTURES, FOLDERS, legacy, records_of, weights, zipped
from tests.support import (
    assert_same,
    corpus,
    digest,
    needs_posix,
    stock_dumps,
    storage_id,
    torchfile_load,
)

REFUSED = {name for name in FIXTURES if name.startswith(("torchscript", "pt2", "package"))}


@pytest.fixture
def src(tmp_path):
    torch.save({"row": torch.arange(1e5).view(100, -1)[3], "epoch": 3}, tmp_path / "in.pt")
    return tmp_path / "in.pt"


@pytest.fixture
def dst(tmp_path):
    return tmp_path / "out.pt"


def digests(path):
    with tk.open(path) as checkpoint:
        dense = [
            t for t in checkpoint.tensors.values() if t.layout == "strided" and t.device != "meta"
        ]
        return {digest(tensor.dtype, tensor.numpy()) for tensor in dense}


def test_it_removes_what_no_tensor_reaches(src, dst):
    report = tk.shrink(src, dst)
    assert_same(torch.load(dst), torch.load(src))
    assert (report.before_bytes, report.after_bytes) == (src.stat().st_size, dst.stat().st_size)
    assert (report.unreachable_bytes, report.lossless) == (396_000, True)
    assert report.after_bytes < 6000


@pytest.mark.parametrize("kind", sorted(FIXTURES.keys() - REFUSED))
def test_each_format_comes_out_as_promised(kind, tmp_path, dst):
    (tmp_path / "in").mkdir()
    family = kind.partition("-")[0]
    dst = dst.with_suffix(f".{family}") if family in ("t7", "safetensors") else dst
    report = tk.shrink(FIXTURES[kind](tmp_path / "in"), dst, drop_optimizer=kind.startswith("zero"))
    assert report.format == (family if family in ("t7", "safetensors") else "zip")
    if report.format == "t7":
        got = torchfile_load(dst, use_list_heuristic=False, utf8_decode_strings=True)
        got = {key: torch.tensor(value) for key, value in got.items()}
    elif report.format == "safetensors":
        got = safetensors.torch.load_file(dst)
    else:
        got = torch.load(dst, weights_only=False)
    want = {key: each.numpy() for key, each in weights().items()} if kind in ARRAYS else weights()
    assert_same(sorted(got.items()), sorted(want.items()))


@pytest.mark.parametrize("kind", sorted(REFUSED))
def test_a_file_with_code_is_sent_to_convert(kind, tmp_path, dst):
    with pytest.raises(tk.UsageError, match="tensorkeep convert"):
        tk.shrink(FIXTURES[kind](tmp_path), dst)
    assert not dst.exists()


@pytest.mark.parametrize("entry", corpus(lambda e: e["format"] not in ("dcp", "torchscript")))
def test_all_of_a_real_file_is_kept(entry, dst):
    """Some have no tensors, so their plain values are compared too."""
    tk.shrink(entry["file"], dst := dst.with_suffix(""))
    assert digests(dst) == digests(entry["file"]) | set(entry["tensors"])
    assert tk.diff(entry["file"], dst).same


@pytest.mark.parametrize("command", [tk.shrink, partial(tk.edit, drop="b")])
def test_safetensors_under_a_pt_name_is_what_torch_loads(command, tmp_path, dst):
    state = {"a": torch.ones(2), "b": torch.zeros(1)}
    safetensors.torch.save_file(state, src := tmp_path / "in.safetensors", {"licence": "MIT"})
    command(src, dst)
    assert_same(torch.load(dst)["a"], state["a"])
    assert zipfile.ZipFile(dst).read("archive/metadata.json") == b'{"licence": "MIT"}'


@pytest.mark.parametrize("suffix", [".safetensors", ".t7", ".npy", ".npz"])
def test_a_pt_file_does_not_get_the_name_of_another_format(suffix, src, dst):
    with pytest.raises(tk.UsageError, match="its name asks for"):
        tk.shrink(src, dst.with_suffix(suffix))


def test_unknown_classes_are_carried_over(src, dst):
    tree = {"net": Net(), "config": Config(), "pair": Pair(1, torch.ones(9)[:2]), "c": Colour.RED}
    torch.save(tree, src)
    tk.shrink(src, dst)
    assert_same(torch.load(dst, weights_only=False), tree)


def test_a_set_of_objects_passes_the_check(src, dst):
    torch.save({Pair(Colour.RED, n) for n in range(50)}, src)
    tk.shrink(src, dst)
    assert torch.load(dst, weights_only=False) == torch.load(src, weights_only=False)


def test_extra_records_are_carried_over(src, dst):
    src.write_bytes(zipped(records_of(src.read_bytes()) | {"notes/card.txt": b"hello"}))
    tk.shrink(src, dst)
    assert zipfile.ZipFile(dst).read("archive/notes/card.txt") == b"hello"


def test_safetensors_metadata_is_carried_over(src, dst):
    safetensors.torch.save_file(weights(), src, {"licence": "MIT"})
    tk.shrink(src, dst, drop="steps")
    with safetensors.safe_open(dst, "pt") as file:
        assert (file.metadata(), len(file.keys())) == ({"licence": "MIT"}, 2)


def with_side_effect():
    records = records_of(stock_dumps(weights()))
    data = records["data.pkl"]
    return zipped(records | {"data.pkl": data[:2] + b"cmod\nsetup\n)R" + pickle.POP + data[2:]})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: legacy(weights()) * 2, "more bytes follow"),
        (lambda: stock_dumps(weights()) + stock_dumps(1), "more bytes follow"),
        (with_side_effect, "mod.setup"),
    ],
)
def test_what_cannot_be_carried_is_refused(src, dst, content, message):
    src.write_bytes(content())
    with pytest.raises(tk.UsageError, match=message):
        tk.shrink(src, dst)
    assert not dst.exists()


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"dedupe": True}])
@pytest.mark.parametrize("damaged", [0, 1, 2])
def test_damage_is_never_given_a_fresh_checksum(src, dst, options, damaged):
    bases = [torch.full((64, 64), value) for value in (1.5, 2.5, 3.5)]
    data = stock_dumps({"whole": bases[0], "part": bases[1][-1], "wide": bases[2].t()})
    mark = bases[damaged][0, :4].numpy().tobytes()
    src.write_bytes(data.replace(mark, bytes(16), 1))
    with pytest.raises(tk.CorruptError, match=["whole", "part", "wide"][damaged]):
        tk.shrink(src, dst, **options)
    assert os.listdir(dst.parent) == ["in.pt"]


def test_a_fault_in_compaction_is_caught_before_the_commit(src, monkeypatch):
    def wrong(tree):
        tree = {**tree, "row": copy.copy(tree["row"])}
        tree["row"].offset += 1
        return tree

    before = src.read_bytes()
    monkeypatch.setattr(drafts, "compact", wrong)
    with pytest.raises(tk.UnsavableError, match="does not read back"):
        tk.shrink(src, src)
    assert (src.read_bytes(), os.listdir(src.parent)) == (before, ["in.pt"])


def test_an_existing_destination_needs_force(src, dst):
    dst.write_bytes(b"precious")
    with pytest.raises(tk.UsageError, match="--force"):
        tk.shrink(src, dst)
    assert dst.read_bytes() == b"precious"
    tk.shrink(src, dst, force=True)
    assert torch.load(dst)["epoch"] == 3


@pytest.mark.parametrize("lossy", [{"drop": "epoch"}, {"dtype": "half"}, {"dedupe": True}])
@needs_posix
def test_only_a_lossless_shrink_replaces_its_source_unasked(src, dst, lossy):
    dst.symlink_to(src)
    before, want = src.read_bytes(), torch.load(src)
    with pytest.raises(tk.UsageError, match="--force"):
        tk.shrink(src, dst, **lossy)
    assert src.read_bytes() == before
    tk.shrink(src, src)
    assert_same(torch.load(src), want)
    assert src.stat().st_size < 6000


@pytest.mark.parametrize("kind", ["pickle", *sorted({*FOLDERS} - {"safetensors-shards"})])
def test_a_source_is_not_replaced_by_another_kind_of_file(kind, tmp_path):
    source = FIXTURES[kind](tmp_path)
    with pytest.raises(tk.UsageError, match="another kind"):
        tk.shrink(source, source, drop_optimizer=kind.startswith("zero"))


def test_a_compressed_file_stays_compressed_in_place(src):
    want = torch.load(src)
    src.write_bytes(gzip.compress(src.read_bytes(), 1))
    assert tk.shrink(src, src).after_bytes == src.stat().st_size
    assert_same(torch.load(io.BytesIO(gzip.decompress(src.read_bytes()))), want)


def test_a_zip_is_not_given_the_name_of_a_safetensors_file(src):
    with pytest.raises(tk.UsageError, match="convert"):
        tk.shrink(src, src.with_suffix(".safetensors"))


def test_a_dry_run_tells_the_size_and_writes_nothing(src, dst):
    planned = tk.shrink(src, dst, dtype="half", dry_run=True)
    assert not dst.exists()
    assert planned.after_bytes == tk.shrink(src, dst, dtype="half").after_bytes


def test_it_says_exactly_what_went(src, dst):
    net = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(4)).sum().backward()
    optimizer.step()
    net.output = torch.ones(100)
    torch.save({"net": net, "optimizer": optimizer.state_dict(), "ema": [torch.ones(5)]}, src)
    report = tk.shrink(src, dst, drop="ema", drop_scratch=True, drop_optimizer=True)
    assert [tuple(each.values()) for each in report.to_dict()["dropped"]] == [
        ("ema", "pattern", 1, 20),
        ("net.output", "scratch", 1, 400),
        ("optimizer", "optimizer", 6, 168),
    ]
    got = torch.load(dst, weights_only=False)
    assert (list(got), got["net"].output.numel(), report.lossless) == (["net"], 0, False)


def test_a_torch7_net_loses_its_scratch_and_keeps_its_weights(tmp_path, dst):
    def tensor(count):
        return Tensor.contiguous(
            MemoryStorage(memoryview(bytes(4 * count))), DTYPES["float32"], (count,)
        )

    fields = {"weight": tensor(6), "output": tensor(5000), "gradInput": tensor(5000)}
    with open(tmp_path / "net.t7", "wb") as file:
        T7File(Call(Global("nn", "Linear"), "new", state=fields)).write(StreamSink(file))
    with pytest.raises(tk.UsageError, match=r"End the name in \.t7"):
        tk.shrink(tmp_path / "net.t7", dst)
    report = tk.shrink(tmp_path / "net.t7", dst := dst.with_suffix(".t7"), drop_scratch=True)
    got = torchfile_load(dst, use_list_heuristic=False)
    assert (got.weight.size, got.output.size, got.gradInput.size) == (6, 0, 0)
    assert [each.path for each in report.dropped] == ["output", "gradInput"]


def test_only_keeps_what_it_names(src, dst):
    tk.shrink(src, dst, only=["epoch"])
    assert torch.load(dst) == {"epoch": 3}


def test_dedupe_ties_weights_and_nothing_else(src, dst):
    weight = torch.randn(64, 64)
    state = {n: {"step": torch.tensor(1.0), "exp_avg": weight.clone()} for n in range(2)}
    tree = {"a": weight, "b": weight.clone(), "optimizer": {"state": state, "param_groups": []}}
    torch.save(tree, src)
    report = tk.shrink(src, dst, dedupe=True)
    got = torch.load(dst)
    assert_same(got, tree)
    assert storage_id(got["a"]) == storage_id(got["b"])
    moments = [tensor for each in got["optimizer"]["state"].values() for tensor in each.values()]
    assert len({storage_id(tensor) for tensor in (*moments, got["a"])}) == 5
    assert "a = b" in str(report)


def test_a_huge_broadcast_stays_small(src, dst):
    torch.save({"w": torch.ones(1).expand(10**15)}, src)
    assert tk.shrink(src, dst, dtype="half").after_bytes < 2000
    assert torch.load(dst)["w"].shape == (10**15,)


def test_urls_and_file_objects_work(src):
    buffer, url = io.BytesIO(), f"memory://{src.parent.name}/small.pt"
    tk.shrink(src, url)
    tk.shrink(url, url)
    tk.shrink(url, buffer)
    assert_same(torch.load(io.BytesIO(buffer.getvalue())), torch.load(src))


def test_progress_rises_to_its_total(src, dst):
    seen = []
    tk.shrink(src, dst, progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]


def test_a_drop_that_frees_nothing_says_so(src):
    torch.save(Net().state_dict(), src)
    assert "also 'embed.weight'" in str(tk.shrink(src, drop="head.weight", dry_run=True))
    assert not tk.shrink(src, drop="body", dry_run=True).notes


def test_zeros_are_never_tied(src):
    torch.save({name: torch.zeros(64, 64) for name in ("m", "v")}, src)
    assert not tk.shrink(src, dedupe=True, dry_run=True).tied
