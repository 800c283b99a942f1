import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.training.model.support import assert_equal, assert_refused


def layers(*names):
    return nn.ModuleDict({name: nn.Linear(2, 2) for name in names})


def test_branches_end_at_a_dot_and_move_at_once(given):
    old, new = layers("l1", "l10", "a", "b"), layers("first", "l10", "a", "b")
    saved = given({"epoch": 1, "net": old.state_dict()})
    assert tk.load_into(new, saved, rename={"l1": "first", "a": "b", "b": "a"}).key == "net"
    for before, after in [("l1", "first"), ("l10", "l10"), ("a", "b"), ("b", "a")]:
        assert_equal(new[after], old[before])


def test_single_names_and_prefixes(given):
    saved = {"norm.gamma": torch.randn(2), "norm.beta": torch.randn(2)}
    model = nn.LayerNorm(2)
    report = tk.load_into(model, given(saved), rename={"norm.gamma": "weight", "norm.beta": "bias"})
    assert report.loaded == ("weight", "bias")
    assert torch.equal(model.weight, saved["norm.gamma"])
    outer = nn.ModuleDict({"body": nn.LayerNorm(2)})
    tk.load_into(outer, given(model.state_dict()), rename={"": "body"})
    assert_equal(outer.body, model)


def test_the_state_dict_is_chosen_by_its_new_names(given):
    old, new = layers("old"), layers("new")
    saved = {"model": layers("other").state_dict(), "teacher": old.state_dict()}
    assert tk.load_into(new, given(saved), rename={"old": "new"}).key == "teacher"


def test_versions_follow_and_ignore_takes_the_old_spelling(given):
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, facts, *rest):
            self.seen = facts.get("version")
            super()._load_from_state_dict(state, prefix, facts, *rest)

    saved = nn.ModuleDict({"old": Versioned(2, 2)}).state_dict()
    saved["old.stale"] = torch.ones(1)
    model = nn.ModuleDict({"new": Versioned(2, 2)})
    report = tk.load_into(model, given(saved), rename={"old": "new"}, ignore="old.stale")
    assert (model.new.seen, report.ignored) == (7, ("new.stale",))


@pytest.mark.parametrize(
    ("rename", "match"),
    [
        ({"l": "a"}, "nothing named 'l'"),
        ({"l1": "l2"}, "two entries would be named 'l2.weight'"),
        ({"l1.bias": "x", "l2.bias": "x"}, "two entries would be named 'x'"),
        ({"l1": 3}, "old names to new ones"),
        (["l1", "l2"], "rename"),
    ],
)
def test_a_rename_that_matches_nothing_or_clashes(given, rename, match):
    saved = given(layers("l1", "l2").state_dict())
    assert_refused(layers("l1", "l2"), saved, match, tk.UsageError, rename=rename, strict=False)
