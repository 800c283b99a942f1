"""A trainer may save to the very file that is being rewritten in place."""

import os
import sys

import pytest
import torch

import tensorkeep as tk
from tensorkeep.tools.write.draft import Draft

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="an open file stays as it is there")


@pytest.fixture
def last(tmp_path):
    torch.save({"weight": torch.zeros(1000)[:10], "step": 1}, tmp_path / "last.pt")
    os.utime(tmp_path / "last.pt", (0, 0))
    return tmp_path / "last.pt"


def after_reading_back(monkeypatch, action):
    check = Draft.check
    monkeypatch.setattr(Draft, "check", lambda *args: (check(*args), action()))


@pytest.mark.parametrize("save", [torch.save, tk.save], ids=["overwritten", "renamed"])
@pytest.mark.parametrize(
    "rewrite",
    [
        lambda path: tk.shrink(path, path),
        lambda path: tk.edit(path, path, drop="w*", force=True),
        lambda path: tk.convert(path, path, force=True),
    ],
    ids=["shrink", "edit", "convert"],
)
def test_a_newer_checkpoint_is_not_replaced_by_the_old_one(save, rewrite, last, monkeypatch):
    after_reading_back(monkeypatch, lambda: save({"step": 2}, last))
    with pytest.raises(tk.UsageError, match="another process"):
        rewrite(last)
    assert torch.load(last) == {"step": 2}
    assert os.listdir(last.parent) == [last.name]


def test_a_checkpoint_that_was_pruned_does_not_come_back(last, monkeypatch):
    after_reading_back(monkeypatch, last.unlink)
    report = tk.shrink_in_place(last.parent)
    assert (report.files, len(report.skipped)) == ([], 1)
    assert os.listdir(last.parent) == []
