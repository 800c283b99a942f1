import gzip
import io
import shlex
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.formats.fixtures import FIXTURES, FOLDERS, weights
from tests.support import CountingFile, corpus, needs_linux, run_python, stock_dumps

MATRIX = 128 * 128 * 4


def explained(obj):
    return tk.explain(io.BytesIO(stock_dumps(obj)))


def assert_exact(report, size):
    assert sum(report.categories.values()) == report.file_bytes == size
    assert min(report.categories.values()) >= 0
    sizes = [finding.bytes for finding in report.findings]
    assert sizes == sorted(sizes, reverse=True)
    assert sum(sizes) <= size


@pytest.fixture(scope="module")
def bloated():
    """Every cause at once, each with a size of its own."""
    torch.manual_seed(0)
    model = nn.Linear(128, 128, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(128)).sum().backward()
    optimizer.step()
    model.output = [torch.randn(5, 128, 128)]
    model.last_batch = model.weight.expand(4, 128, 128) * 2
    return {
        "model": model,
        "best": model.weight.detach().clone(),
        "optimizer": optimizer.state_dict(),
        "it's [a] -row": np.zeros(MATRIX * 3, "u1"),
        "sample": torch.randn(7, 128, 128)[3],
    }


def test_each_cause_is_found_with_its_bytes(bloated):
    report = explained(bloated)
    assert_exact(report, len(stock_dumps(bloated)))
    assert [(f.kind, f.path, round(f.bytes / MATRIX)) for f in report.findings] == [
        ("unreached", "sample", 6),
        ("scratch", "model.output", 5),
        ("candidate", "model.last_batch", 4),
        ("pickled", "it's [a] -row", 3),
        ("optimizer", "optimizer", 2),
        ("duplicate", "best", 1),
    ]
    exact = {"weights": 2, "scratch": 5, "unreached": 6, "duplicates": 1}
    assert {key: report.categories[key] / MATRIX for key in exact} == exact
    assert report.categories["optimizer"] == 2 * MATRIX + 4
    assert "requires a gradient" in report.findings[2].cause


def run_fix(fix, folder):
    """Run the commands as a shell would, and return the size of what the last one writes."""
    for command in fix.split(" && "):
        program, *words = shlex.split(command)
        assert (program, main(words)) == ("tensorkeep", 0)
    size = (folder / words[3]).stat().st_size
    (folder / words[3]).unlink()
    return size


def test_each_fix_runs_and_saves_what_it_promises(bloated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(bloated, "-my $file.pt")
    report = tk.explain("-my $file.pt")
    lossless, *others = report.findings
    base = run_fix(lossless.fix, tmp_path)
    assert report.file_bytes - base == pytest.approx(lossless.bytes, abs=3000)
    for finding in others:
        assert base - run_fix(finding.fix, tmp_path) == pytest.approx(finding.bytes, abs=3000)


def test_a_candidate_under_two_paths_is_dropped_from_both(tmp_path):
    layer = nn.Linear(2, 2)
    layer.seen = torch.randn(128, 128)
    torch.save(nn.Sequential(layer, layer), tmp_path / "a.pt")
    (finding,) = tk.explain(tmp_path / "a.pt").findings
    assert run_fix(finding.fix, tmp_path) < MATRIX


def test_copies_in_safetensors_are_tied_by_way_of_a_pt_file(tmp_path):
    weight = torch.randn(128, 128)
    safetensors.torch.save_file({"a": weight, "b": weight.clone()}, tmp_path / "a.safetensors")
    (finding,) = tk.explain(tmp_path / "a.safetensors").findings
    assert run_fix(finding.fix, tmp_path) < 1.1 * MATRIX


def test_a_live_object_is_measured_as_stock_would_write_it(bloated, tmp_path):
    live, saved = tk.explain(bloated), explained(bloated)
    assert [(f.kind, f.path) for f in live.findings] == [(f.kind, f.path) for f in saved.findings]
    assert_exact(live, live.file_bytes)
    assert live.file_bytes == pytest.approx(saved.file_bytes, abs=3000)
    paths = {"path": tmp_path / "a.pt", "small_path": tmp_path / "b.pt"}
    for finding in live.findings:
        exec(finding.fix, {"tensorkeep": tk, "obj": bloated, **paths})
        result = paths["small_path" if "small_path" in finding.fix else "path"]
        assert finding.kind not in [after.kind for after in tk.explain(result).findings]
        result.unlink()


def test_a_tidy_file_has_no_findings():
    model = nn.Sequential(nn.Embedding(128, 128), nn.LayerNorm(128), nn.Linear(128, 128))
    model[2].weight = model[0].weight
    report = explained(model.state_dict())
    assert report.findings == []
    assert report.categories["weights"] == MATRIX + 3 * 128 * 4
    assert "--dtype bfloat16" in str(report)


def test_one_flat_buffer_is_divided_between_its_uses():
    flat = torch.randn(1000)
    state = {"state": {0: {"exp_avg": flat[100:400]}}, "param_groups": []}
    sizes = explained({"trainer": state, "w": flat[:100], "half": flat[:50]}).categories
    assert (sizes["weights"], sizes["optimizer"], sizes["unreached"]) == (400, 1200, 2400)


@pytest.mark.parametrize(
    ("obj", "kind"),
    [
        ({"epoch": 3}, "no_tensors"),
        ({"a": torch.zeros(0), "b": torch.zeros(0, 4)}, "all_empty"),
        (nn.Linear(999, 999, device="meta").state_dict(), "all_meta"),
        ({"a": torch.zeros(2), "b": torch.zeros(2, device="meta")}, "some_meta"),
    ],
)
def test_a_suspiciously_small_file_is_flagged(obj, kind):
    for report in (explained(obj), tk.explain(obj)):
        assert [finding.kind for finding in report.findings] == [kind]
        assert report.categories["weights"] <= 8
        assert "Is something missing?" in str(report)


def test_many_tiny_tensors_blame_the_container():
    assert explained([torch.ones(()) * n for n in range(200)]).findings[0].kind == "container"


def test_extra_records_and_further_objects_are_told():
    file = io.BytesIO(stock_dumps(torch.ones(2)))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("archive/notes.txt", bytes(5000))
    second = stock_dumps(torch.ones(9000))
    report = tk.explain(io.BytesIO(file.getvalue() + second))
    found = [(f.kind, f.path, f.bytes) for f in report.findings]
    assert found == [("trailing", "", len(second)), ("extra", "notes.txt", 5000)]


def test_a_compressed_file_is_explained_at_its_size_on_disk(bloated):
    data = gzip.compress(stock_dumps(bloated), 1)
    report = tk.explain(io.BytesIO(data))
    assert_exact(report, len(data))
    assert report.findings[0].kind == "unreached"


@pytest.mark.parametrize("name", FIXTURES)
def test_every_format_sums_exactly(name, tmp_path):
    path = FIXTURES[name](tmp_path)
    report = tk.explain(path)
    assert_exact(
        report, report.file_bytes if name in FOLDERS or "-in-" in name else path.stat().st_size
    )
    has_second_copy = name.startswith("zero")  # in the model files
    if not has_second_copy and not name.endswith(
        ("deflated", "gzip", "bzip2", "xz", "protocol-0", "tka")
    ):
        assert report.categories["weights"] == sum(t.nbytes for t in weights().values())


@pytest.mark.parametrize("entry", corpus(lambda entry: not entry["name"].endswith("data.json")))
def test_every_real_file_sums_exactly(entry):
    file = entry["file"]
    report = tk.explain(file)
    if file.name == ".metadata":
        size = sum(f.stat().st_size for f in file.parent.iterdir() if f.suffix != ".json")
    elif file.name.endswith(".index.json"):
        size = sum(f.stat().st_size for f in file.parent.iterdir())
    else:
        size = file.stat().st_size
    assert_exact(report, size)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(0, 60)] * 2, st.integers(1, 4)), min_size=1, max_size=5))
def test_unreached_bytes_are_those_that_save_leaves_out(slices):
    base = torch.arange(3600.0).reshape(60, 60)
    views = [base[start:stop, ::step] for start, stop, step in slices]
    obj = {"w": views[::2], "optimizer": views[1::2]}
    sizes = explained(obj).categories
    with zipfile.ZipFile(io.BytesIO(tk.dumps(obj))) as archive:
        kept = sum(i.file_size for i in archive.infolist() if "/data/" in i.filename)
    assert (sizes["weights"] + sizes["optimizer"], sizes["unreached"]) == (kept, 14_400 - kept)


def test_tensors_that_differ_are_only_sampled():
    file = CountingFile(stock_dumps([torch.randn(1024, 1024) for _ in range(4)]))
    assert tk.explain(file).findings == []
    assert file.count < 1 << 20


@pytest.mark.slow
@needs_linux
def test_gigabytes_of_copies_take_little_memory(tmp_path):
    gigabyte = torch.ones(1 << 28)
    tk.save([torch.from_dlpack(gigabyte) for _ in range(3)], tmp_path / "a.pt")
    code = """
        import sys, tensorkeep
        print(tensorkeep.explain(sys.argv[1]).categories["duplicates"])
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    duplicates, peak_kib = map(int, run_python(code, tmp_path / "a.pt").split())
    print(f"peak: {peak_kib >> 10} MiB")
    assert duplicates == 2 << 30
    assert peak_kib < 256 << 10
