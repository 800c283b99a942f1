"""The shape of the package: what a load and a save import, and that no files form a circle."""

import graphlib
import gzip
import re
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import grimp
import pytest

import tensorkeep as tk
from tensorkeep.formats import catalog
from tests.core_alone import outer_folders

PACKAGE = Path(tk.__file__).parent
SAVE_AND_LOAD = """
import sys, torch, tensorkeep as tk
tk.save({"model": torch.nn.Linear(2, 2).state_dict(), "step": 1}, sys.argv[1])
assert tk.load(sys.argv[1])["model"]["weight"].shape == (2, 2)
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "tensorkeep":
        print(module.__file__)
"""


def test_a_save_and_a_load_import_few_lines(tmp_path):
    command = [sys.executable, "-c", SAVE_AND_LOAD, tmp_path / "small.pt"]
    files = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    lines = {
        Path(file).relative_to(PACKAGE).as_posix(): Path(file).read_bytes().count(b"\n")
        for file in sorted(files)
    }
    assert "formats/zip/reader.py" in lines
    assert sum(lines.values()) <= 11_000, "\n".join(f"{n:5} {file}" for file, n in lines.items())


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count. Those for annotations alone do not."""
    graph = grimp.build_graph("tensorkeep", exclude_type_checking_imports=True, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_two_classes_have_one_name():
    homes = defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        for name in re.findall(r"^class _?(\w+)", file.read_text("utf-8"), re.MULTILINE):
            homes[name].append(file.relative_to(PACKAGE).as_posix())
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_every_format_is_in_the_table():
    formats = [each for each in vars(catalog).values() if isinstance(each, catalog.Format)]
    assert set(formats) == set(catalog.TABLE)


@pytest.mark.parametrize("row", catalog.TABLE, ids=lambda row: row.name)
def test_the_modules_of_a_row_have_what_its_mark_promises(row):
    needs = {
        catalog.Bytes: ["read_index" if row is catalog.INDEX else "read"],
        catalog.Members: ["read_listing"],
        catalog.Files: ["find_sets", "read_folder"],
    }[type(row.mark)]
    if not getattr(row.mark, "is_sure", True):
        needs.append("matches")
    assert [name for name in needs if not hasattr(row.reader, name)] == []
    assert not row.writer or hasattr(import_module(f"tensorkeep.{row.writer}"), "lay_out")


@pytest.fixture
def core_alone(monkeypatch):
    """As if the other folders were deleted. `make test-core` deletes them."""
    for name in [*sys.modules, *(f"tensorkeep.{folder.name}" for folder in PACKAGE.iterdir())]:
        package, _, inside = name.partition(".")
        if package == "tensorkeep" and inside.partition(".")[0] in outer_folders(PACKAGE):
            monkeypatch.setitem(sys.modules, name, None)
    for row in catalog.TABLE:
        monkeypatch.delitem(vars(row), "reader", raising=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x93NUMPY\1\0", r"a \.npy file, which needs tensorkeep/interop"),
        (gzip.compress(b"abc"), "gzip, which needs tensorkeep/interop"),
        (b"\x89TKA\r\n\x1a\n", "archive, which needs tensorkeep/archiving"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=["npy", "gzip", "tka", "wrong"],
)
def test_a_format_whose_folder_is_missing_says_so(content, message, core_alone):
    with pytest.raises(tk.FormatError, match=message):
        tk.loads(content)


def test_places_that_need_a_missing_folder_say_so(core_alone, tmp_path):
    (tmp_path / ".metadata").touch()
    with pytest.raises(tk.FormatError, match="needs tensorkeep/sharded"):
        tk.load(tmp_path)
    with pytest.raises(tk.FormatError, match="needs tensorkeep/interop"):
        tk.load(tmp_path / ".metadata" / "member.pt")
    with pytest.raises(FileNotFoundError):
        tk.load(tmp_path / "absent.pt")
