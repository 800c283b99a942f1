import io
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import system
from tests.support import assert_same, needs_posix, stock_dumps, storage_id

ROWS = torch.arange(3000.0).view(100, 30)


def one_tensor(out):
    out["classes"] = ["a", "b"]
    for batch in ROWS.split(30):
        out.append("features", batch)
    out["mean"] = ROWS[3]
    return {"classes": ["a", "b"], "features": ROWS, "mean": ROWS[3]}


def in_turn(out):
    for number, batch in enumerate(ROWS.split(25)):
        out.append("features", batch)
        out.append("labels", batch[:, 0].long())
        out["done"] = torch.tensor(number)
    return {"features": ROWS, "labels": ROWS[:, 0].long(), "done": torch.tensor(3)}


def odd_rows(out):
    out.append("none", ROWS[:0])
    out.append("wide", torch.ones(2, 0))
    out.append("mixed", ROWS[:2].T.contiguous().T.requires_grad_())
    out.append("mixed", ROWS[2:4].numpy().astype(">f4"))
    with tk.open(io.BytesIO(stock_dumps([ROWS]))) as checkpoint:
        out.append("mixed", checkpoint.tensors["0"][4:6])
    out.append(7, torch.ones(3, dtype=torch.float8_e5m2))
    return {
        "none": ROWS[:0],
        "wide": torch.ones(2, 0),
        "mixed": ROWS[:6],
        7: torch.ones(3).to(torch.float8_e5m2),
    }


FILLS = [one_tensor, in_turn, odd_rows, lambda out: {}]


@pytest.mark.parametrize("fill", FILLS)
def test_it_is_an_ordinary_file(fill, tmp_path):
    with tk.create(path := tmp_path / "out.pt") as out:
        wanted = fill(out)
    assert list(tmp_path.iterdir()) == [path]
    for loaded in (torch.load(path), torch.load(path, mmap=True), tk.load(path)):
        assert_same(loaded, wanted)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    assert tk.verify(path).status == "verified"
    assert "other record" not in str(tk.inspect(path))


@pytest.mark.parametrize("fill", FILLS[:2])
def test_to_a_url_and_to_a_file_object(fill):
    pytest.importorskip("fsspec")
    pytest.importorskip("tensorkeep.remote")
    with tk.create(url := f"memory://create/{fill.__name__}.pt") as out:
        wanted = fill(out)
    assert_same(tk.load(url), wanted)
    with tk.create(file := io.BytesIO()) as out:
        fill(out)
    assert_same(torch.load(io.BytesIO(file.getvalue())), wanted)


def test_a_value_is_written_at_once_with_its_ties(tmp_path):
    value = {"whole": (whole := torch.ones(4)), "part": whole[2:], "list": [1]}
    with tk.create(tmp_path / "out.pt") as out:
        out["value"] = value
        whole.zero_()
        value["list"].clear()
    loaded = torch.load(tmp_path / "out.pt")["value"]
    assert_same(loaded, {"whole": torch.ones(4), "part": torch.ones(2), "list": [1]})
    assert storage_id(loaded["whole"]) == storage_id(loaded["part"])


@pytest.mark.parametrize("fill", FILLS[:2])
def test_an_exception_leaves_the_old_file(fill, tmp_path):
    (path := tmp_path / "out.pt").write_bytes(b"old")

    def interrupted():
        with tk.create(path) as out:
            fill(out)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def test_a_refused_call_changes_nothing(tmp_path):
    with tk.create(tmp_path / "out.pt") as out:
        out["set"] = 1
        out.append("rows", ROWS)
        for key, rows, error in [
            ("rows", ROWS[:, :2], tk.MismatchError),
            ("rows", ROWS.double(), tk.MismatchError),
            ("set", ROWS, tk.UsageError),
            ("new", torch.tensor(1), tk.UnsavableError),
            ("new", np.array(["text"]), tk.UnsavableError),
        ]:
            with pytest.raises(error, match=repr(key)):
                out.append(key, rows)
        with pytest.raises(tk.UnsavableError, match="'new'"):
            out["new"] = lambda: None
    assert_same(torch.load(tmp_path / "out.pt"), {"set": 1, "rows": ROWS})
    with pytest.raises(tk.UsageError, match="closed"):
        out["late"] = 1


def test_a_failure_that_was_swallowed_saves_nothing(tmp_path):
    data = bytearray(stock_dumps([ROWS]))
    data[data.index(ROWS.numpy().tobytes()) + 9] ^= 1
    out = tk.create(tmp_path / "out.pt")
    with tk.open(io.BytesIO(data)) as damaged, pytest.raises(tk.CorruptError):
        out.append("rows", damaged.tensors["0"])
    with pytest.raises(tk.UsageError, match="earlier write failed"):
        out.close()
    assert not list(tmp_path.iterdir())


@needs_posix
def test_recover_gets_what_a_killed_writer_had_finished(tmp_path):
    code = """
import os, sys, numpy as np, tensorkeep as tk
out = tk.create(sys.argv[1])
out["classes"] = ["a", "b"]
for start in range(0, 3000, 600):
    out.append("labels", np.arange(20))
    out.append("features", np.arange(start, start + 600, dtype="f4").reshape(20, 30))
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", code, tmp_path / "out.pt"], check=False)
    assert done.returncode == -signal.SIGKILL
    (partial,) = tmp_path.glob("out.pt.partial-*")
    tk.save(1, tmp_path / "other.pt")  # which clears away other temporary files
    for source in (partial, tmp_path / "out.pt"):
        tk.recover(source, tmp_path / "saved.pt", force=True)
        wanted = {"classes": ["a", "b"], "labels": torch.arange(20).repeat(5), "features": ROWS}
        assert_same(torch.load(tmp_path / "saved.pt"), wanted)


def test_reserved_space_is_never_taken_for_rows(tmp_path, monkeypatch):
    rows = torch.rand(700_001, 1)  # several buffers, and no whole number of them
    with tk.create(tmp_path / "out.pt") as out:
        out.append("rows", rows)
        (partial,) = tmp_path.glob("out.pt.partial-*")
        lengths, write = [partial.stat().st_size], system.write

        def watched(fd, data):
            lengths.append(partial.stat().st_size)
            return write(fd, data)

        monkeypatch.setattr(system, "write", watched)
        out.append("rows", rows)
    assert lengths[1] == lengths[0]  # `recover` reads rows up to the end of the file
    assert torch.equal(torch.load(tmp_path / "out.pt")["rows"], torch.cat([rows, rows]))


def test_a_file_cut_anywhere_gives_only_right_rows():
    rows = torch.arange(1, 41, dtype=torch.uint8)
    with tk.create(file := io.BytesIO()) as out:
        out["first"] = torch.ones(2)
        out.append("rows", rows)
        out["last"] = 3
    data, counts = file.getvalue(), set()
    for size in range(data.index(b"archive/data/0"), data.index(b"archive/data.pkl"), 3):
        tk.recover(io.BytesIO(data[:size]), recovered := io.BytesIO())
        loaded = torch.load(io.BytesIO(recovered.getvalue()))
        assert loaded["first"].is_meta or loaded["first"].tolist() == [1, 1]
        found = loaded.get("rows", rows[:0])
        assert torch.equal(found, rows[: len(found)])
        counts.add(len(found))
    assert len(counts) > 10
    assert (loaded["last"], max(counts)) == (3, 40)
