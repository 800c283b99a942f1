"""Checkpoints inside zip and tar files."""

import bz2
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile

import pytest
import safetensors.torch
import torch

import tensorkeep as tk
from tensorkeep.files import system
from tensorkeep.interop import paths
from tests.formats.fixtures import FIXTURES, legacy, tarred, weights, zipped
from tests.support import CORPUS, CountingFile, assert_same, stock_dumps

STOCK, OTHER = stock_dumps(weights()), stock_dumps({"other": torch.ones(2)})
PACKERS = {
    "stored.zip": lambda files: zipped(files, root=""),
    "deflated.zip": lambda files: zipped(files, root="", method=zipfile.ZIP_DEFLATED),
    "bzip2.zip": lambda files: zipped(files, root="", method=zipfile.ZIP_BZIP2),
    "lzma.zip": lambda files: zipped(files, root="", method=zipfile.ZIP_LZMA),
    "pax.tar": tarred,
    "gnu.tar": lambda files: tarred(files, tarfile.GNU_FORMAT),
    "a.tar.gz": lambda files: gzip.compress(tarred(files)),
    "a.tar.bz2": lambda files: bz2.compress(tarred(files)),
    "a.tar.xz": lambda files: lzma.compress(tarred(files), preset=0),
}
LONG = "très " * 30 + "long/10:00/model.pt"


def pack(folder, name, files):
    (path := folder / name).write_bytes(PACKERS[name](files))
    return path


@pytest.mark.parametrize("name", PACKERS)
def test_a_path_goes_on_inside(name, tmp_path):
    big = {"w": torch.arange(50_000.0)}
    files = {"./a.pt": OTHER, LONG: STOCK, "big.pt": legacy(big), "notes.txt": b"hello"}
    path = pack(tmp_path, name, files)
    assert_same(tk.load(path / LONG), weights())
    assert_same(tk.load(path / "big.pt"), big)
    assert list(tk.load(path / "a.pt")) == ["other"]
    with pytest.raises(tk.FormatError, match=r"3 checkpoints: 'a\.pt', 'big\.pt', 'très") as caught:
        tk.load(path)
    assert f"{path}/a.pt" in caught.value.advice
    with pytest.raises(tk.FormatError, match=r"notes\.txt: it is a text file"):
        tk.load(path / "notes.txt")
    with pytest.raises(FileNotFoundError, match=r"b\.pt"):
        tk.load(path / "b.pt")
    with pytest.raises(NotADirectoryError):
        tk.load(path / "notes.txt" / "more")


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_with_one_checkpoint_opens_as_it(name, tmp_path):
    files = {"args.bin": stock_dumps({"lr": 1}), "m/weights": STOCK, "m/._weights.pt": b"\0\5\x16"}
    assert_same(tk.load(pack(tmp_path, name, files)), weights())


@pytest.mark.parametrize("form", ["zip", "gztar"])
@pytest.mark.parametrize("name", ["dcp", "safetensors-shards", "zip-shards"])
def test_a_set_of_files_in_an_archive_is_one_checkpoint(name, form, tmp_path):
    (step := tmp_path / "run" / "step").mkdir(parents=True)
    inside = FIXTURES[name](step).relative_to(tmp_path / "run")
    path = shutil.make_archive(tmp_path / "packed", form, tmp_path / "run")
    for place in (path, f"{path}/{inside}", f"{path}/step/"):
        assert_same(dict(sorted(tk.load(place).items())), dict(sorted(weights().items())))


def test_an_archive_may_be_in_another(tmp_path):
    path = pack(tmp_path, "a.tar.gz", {"in.zip": zipped({"a.pt": STOCK, "b.pt": OTHER}, root="")})
    assert_same(tk.load(path / "in.zip" / "a.pt"), weights())


def test_links_in_a_tar_are_followed_within_it(tmp_path):
    (tmp_path / "outside.pt").write_bytes(OTHER)
    links = {
        "s/soft.pt": "../blob",
        "out.pt": "../outside.pt",
        "loop.pt": "loop.pt",
        "hard": "blob",
    }
    with tarfile.open(path := tmp_path / "cache.tar", "w") as archive:
        (blob := tarfile.TarInfo("blob")).size = len(STOCK)
        archive.addfile(blob, io.BytesIO(STOCK))
        for name, target in links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = (
                tarfile.LNKTYPE if name == "hard" else tarfile.SYMTYPE,
                target,
            )
            archive.addfile(link)
    for name in ("s/soft.pt", "hard"):
        assert_same(tk.load(path / name), weights())
    for name in ("out.pt", "loop.pt"):
        with pytest.raises(FileNotFoundError):
            tk.load(path / name)


@pytest.mark.parametrize("name", ["pax.tar", "a.tar.gz"])
def test_what_precedes_a_cut_is_read_and_the_rest_is_not_called_absent(name, tmp_path):
    noise = torch.rand(20_000, generator=torch.Generator().manual_seed(0))
    path = pack(tmp_path, name, {"a.pt": STOCK, "b.pt": stock_dumps(noise), "c.pt": OTHER})
    path.write_bytes(path.read_bytes()[:40_000])
    assert_same(tk.load(path / "a.pt"), weights())
    for place in (path, path / "b.pt", path / "c.pt"):
        with pytest.raises(tk.CorruptError, match="truncated"):
            tk.load(place)


def test_a_compressed_member_is_checked_by_the_zips_checksum(tmp_path):
    data = safetensors.torch.save({"w": torch.rand(50_000)})
    packed = bytearray(PACKERS["deflated.zip"]({"m.safetensors": data}))
    packed[packed.rindex(b"PK\1\2") + 16] ^= 1
    with pytest.raises(tk.CorruptError, match=r"m\.safetensors: .*CRC-32"):
        tk.loads(packed)


@pytest.mark.parametrize("name", ["stored.zip", "pax.tar"])
def test_a_stored_member_is_read_lazily(name):
    file = CountingFile(PACKERS[name]({"m.pt": stock_dumps({"w": torch.zeros(1 << 20)})}))
    with tk.open(file) as checkpoint:
        assert checkpoint.tensors["w"][:2].numpy().tolist() == [0, 0]
    assert file.count < 200_000


def test_members_count_against_the_limit_together(tmp_path):
    member = stock_dumps(torch.zeros(100_000))
    path = pack(tmp_path, "deflated.zip", {f"{n}.pt": member for n in range(4)})
    with tk.limits(expansion=2, expansion_floor=1_000_000), paths.open_folder(path) as folder:
        for name in ("0.pt", "1.pt"):
            folder.open(name).peek(1000, 1)
        with pytest.raises(tk.LimitError):
            folder.open("2.pt").peek(1000, 1)


def test_an_ordinary_path_is_opened_once_and_never_taken_apart(tmp_path, monkeypatch):
    (path := tmp_path / "a.zip").mkdir()
    (path / "m.pt").write_bytes(STOCK)
    opened, real = [], system.open
    monkeypatch.setattr(system, "open", lambda *args: opened.append(args[0]) or real(*args))
    monkeypatch.setattr(paths, "_splits", None)
    monkeypatch.setattr(tempfile, "SpooledTemporaryFile", None)
    tk.load(path / "m.pt")
    assert opened == [str(path / "m.pt")]


def test_a_url_goes_on_inside(tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}/runs.zip/a.tar.gz"  # the first is a folder
    with fsspec.open(url, "wb") as file:
        file.write(PACKERS["a.tar.gz"]({"x/model.safetensors": STOCK, "b.pt": OTHER}))
    for place in (f"{url}/x/model.safetensors", f"{url}/x/"):
        assert_same(tk.load(place), weights())


def test_stock_gets_a_member_that_only_it_can_load(tmp_path):
    import dill

    path = pack(tmp_path, "pax.tar", {"a.pt": STOCK})
    assert_same(tk.load(path / "a.pt", pickle_module=dill, weights_only=False), weights())


def test_torchs_distributed_load_reads_from_an_archive(tmp_path):
    import torch.distributed.checkpoint as dcp

    from tensorkeep.distributed import Reader

    FIXTURES["dcp"](tmp_path / "run" / "step")
    path = shutil.make_archive(tmp_path / "run", "tar", tmp_path / "run")
    state = {name: torch.zeros_like(tensor) for name, tensor in weights().items()}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, storage_reader=Reader(f"{path}/step"))
    assert_same(state, weights())


SB3 = CORPUS.parent / "stacks" / "sb3-imitation.zip"


@pytest.mark.skipif(not SB3.exists(), reason="the files of real training stacks are absent")
def test_stable_baselines():
    with pytest.raises(tk.FormatError, match=r"'policy\.optimizer\.pth', 'policy\.pth'"):
        tk.load(SB3)
    with zipfile.ZipFile(SB3) as archive:
        want = torch.load(io.BytesIO(archive.read("policy.pth")), "cpu", weights_only=True)
    assert_same(tk.load(SB3 / "policy.pth", "cpu"), want)


@pytest.mark.parametrize("name", ["deflated.zip", "pax.tar", "a.tar.gz"])
def test_shrink_never_replaces_an_archive_by_its_member(name, tmp_path):
    path = pack(tmp_path, name, {"config.yaml": b"size: 3", "model.pt": STOCK})
    before = path.read_bytes()
    for source in (path, path / "model.pt"):
        with pytest.raises(tk.UsageError, match="replace the archive"):
            tk.shrink(source, path, force=True)
    assert path.read_bytes() == before


def test_a_data_pkl_beside_a_checkpoint_does_not_make_a_zip_torchs_own(tmp_path):
    path = pack(tmp_path, "stored.zip", {"run/data.pkl": b"\x80\x02]q\0.", "run/model.pt": STOCK})
    assert_same(tk.load(path), weights())


@pytest.mark.parametrize("dumps", [safetensors.torch.save, legacy])
def test_the_zips_checksum_covers_a_stored_member_that_has_none(dumps, tmp_path):
    data = zipped({"model": dumps({"w": torch.ones(500)})}, root="")
    one, two = (torch.full((8,), value).numpy().tobytes() for value in (1.0, 2.0))
    (path := tmp_path / "a.zip").write_bytes(data.replace(one, two, 1))
    for use in (tk.load, lambda source: tk.convert(source, tmp_path / "out.pt")):
        with pytest.raises(tk.CorruptError, match="checksum"):
            use(path / "model")
    assert tk.load(path, verify=False)["w"].max() == 2
