import cProfile
import fnmatch
import random
import re

import pytest
import torch

import tensorkeep as tk
from tests import classes
from tests.support import stock_loads


def saved(obj, **options):
    return stock_loads(tk.dumps(obj, **options), weights_only=False)


def test_entries_disappear_and_a_branch_covers_flat_keys():
    state = {"model": classes.Net().state_dict(), "epoch": 1, "log": [0.5]}
    loaded = saved(state, drop=["model.body", "log"])
    assert (list(loaded), list(loaded["model"])) == (
        ["model", "epoch"],
        ["embed.weight", "head.weight"],
    )
    assert loaded["model"]._metadata == state["model"]._metadata


def test_attributes_and_items_become_empty():
    model = classes.Net()
    model.cache = {"last": (torch.ones(9).half(), "note")}
    loaded, items = saved([model, (torch.ones(2).long(), 1)], drop=["0.cache", "0.body.0", "1.0"])
    assert (loaded.cache["last"][0].dtype, loaded.cache["last"][0].numel()) == (torch.float16, 0)
    assert loaded.cache["last"][1] == "note"
    assert (type(loaded.body[0].weight), loaded.body[0].weight.numel()) == (torch.nn.Parameter, 0)
    assert (loaded.body[0].in_features, loaded.body[1].weight.numel()) == (4, 4)
    assert (items[0].dtype, items[0].numel(), items[1]) == (torch.int64, 0, 1)


def test_one_name_of_a_tie_goes_alone():
    loaded = saved(classes.Net(), drop="head.weight")
    assert (loaded.head.weight.numel(), loaded.embed.weight.numel()) == (0, 24)


def test_a_shared_container_is_not_changed_behind_its_other_name():
    shared = {"w": torch.ones(1), "b": torch.ones(1)}
    obj = {"model": shared, "ema": shared}
    assert list(saved(obj, drop="ema")["model"]) == ["w", "b"]
    assert list(saved(obj, drop="*.w")["model"]) == ["b"]
    with pytest.raises(tk.UsageError, match=r"'ema.w' and 'model.w' are one place"):
        saved(obj, drop="ema.w")
    assert list(tk.loads(tk.dumps(obj), only="ema.w")) == ["ema"]


def test_only_leaves_objects_working():
    loaded = tk.loads(tk.dumps(classes.Net()), only="body", weights_only=False)
    assert loaded.body(torch.ones(2, 4)).shape == (2, 4)
    assert (loaded.embed.weight.numel(), loaded.embed.num_embeddings) == (0, 6)


def test_a_pattern_that_matches_nothing_is_an_error():
    with pytest.raises(tk.UsageError, match=r"'optimiser' matches nothing.*'optimizer'"):
        saved({"optimizer": 1, "epoch": 2}, drop=["epoch", "optimiser"])


def test_patterns_mean_what_the_shell_means():
    rng = random.Random(0)
    paths = {".".join(rng.choices(["a", "b", "ab", "[a]"], k=rng.randint(1, 4))) for _ in range(80)}
    data = tk.dumps(dict.fromkeys(paths, 1))

    def covered(pattern):
        by_name = {path for path in paths if f"{path}.".startswith(f"{pattern}.")}
        return by_name | {*fnmatch.filter(paths, pattern), *fnmatch.filter(paths, f"{pattern}.*")}

    pieces = ["a", "b", ".", ".", "*", "?", "[a]", "[!a]", "["]
    patterns = ["".join(rng.choices(pieces, k=rng.randint(1, 7))) for _ in range(2000)]
    patterns = [pattern for pattern in patterns if 0 < len(covered(pattern)) < 12]
    for count in (1, 1, 1, 3, 3, 10, len(patterns)):
        some = rng.sample(patterns, count)
        assert set(tk.loads(data, only=some)) == set().union(*map(covered, some))


@pytest.mark.parametrize("form", ["layers.{}.weight", "layers.{}.*", "*.{}.w?ight"])
def test_ten_times_the_names_take_ten_times_the_calls(form):
    def calls(count):
        data = tk.dumps({f"layers.{index}.weight": index for index in range(count)})
        re.purge()
        with cProfile.Profile() as profile:
            assert len(tk.loads(data, only=map(form.format, range(count)))) == count
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)
    assert calls(500) < 13 * calls(50)


def test_no_bytes_of_a_dropped_item_stay():
    def secret():
        return torch.full((64,), 0xEE, dtype=torch.uint8)

    cycle = {"tensor": secret()}
    cycle["self"] = cycle
    item = [secret(), secret().untyped_storage(), {secret(): 1}, cycle]
    data = tk.dumps({"cycle": cycle, "list": [item, 1]}, drop=["cycle", "list.0"])
    assert b"\xee" * 8 not in data
    assert stock_loads(data)["list"][1] == 1
