import pytest
import torch

import tensorkeep as tk
from tensorkeep.files import memory


@pytest.mark.parametrize(
    ("least_rate", "wanted"),
    [(0, [memory._HUGE]), (1e30, [memory._HUGE, memory._NOT_HUGE, memory._HUGE])],
    ids=["fast", "slow"],
)
def test_a_load_does_without_huge_pages_only_while_they_are_slow(
    least_rate, wanted, tmp_path, monkeypatch
):
    weight = torch.rand(2 << 20)
    torch.save(weight, tmp_path / "a.pt")
    heard, advise = [], memory._advise
    monkeypatch.setattr(memory, "_advise", lambda *args: (heard.append(args[1]), advise(*args)))
    monkeypatch.setattr(memory, "_WINDOW", 2 << 20)
    monkeypatch.setattr(memory, "_LEAST_RATE", least_rate)
    assert torch.equal(tk.load(tmp_path / "a.pt"), weight)
    assert [advice for advice in heard if advice != memory._POPULATE_WRITE] == wanted
