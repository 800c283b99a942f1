import argparse
import gzip
import json
import re
import shlex
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests import classes
from tests.support import assert_same, run_python, stock_dumps, storage_id


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edited(saved, **edits):
    torch.save(saved, "in.pt")
    tk.edit("in.pt", "out.pt", force=True, **edits)
    return torch.load("out.pt", weights_only=False)


def net(first="encoder", second="head"):
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    return nn.Sequential(OrderedDict([(first, body), (second, nn.Linear(3, 1))]))


@pytest.mark.parametrize(
    ("saved", "rename", "wanted"),
    [
        ({"a": {"x": 1}, "ab": 2}, {"a": "c"}, {"c": {"x": 1}, "ab": 2}),
        ({"a.x": 1, "ab.x": 2, "b.a.x": 3}, {"a": "c"}, {"c.x": 1, "ab.x": 2, "b.a.x": 3}),
        ({"a": {"x": 1}, "a.y": 2}, {"a": "c"}, {"c": {"x": 1}, "c.y": 2}),
        ({"a": 1, "b": 2}, {"a": "b", "b": "a"}, {"b": 1, "a": 2}),
        ({"m": {"e.w": 1, "h": 2}}, {"m": "n", "m.e": "n.f"}, {"n": {"f.w": 1, "h": 2}}),
        ({"m": {"module.w": 1}}, {"m.module": "m"}, {"m": {"w": 1}}),
        ({"m": {"w": 1}, "e": {"v": 2}}, {"e": "m.e"}, {"m": {"w": 1, "e": {"v": 2}}}),
        ({"m": {"w": 1, "e": 2}}, {"m.e": "e"}, {"m": {"w": 1}, "e": 2}),
        ({"w": 1}, {"": "net"}, {"net.w": 1}),
        (
            {"l1.w": 1, "l22": {"w": 2}},
            {re.compile(r"l(\d+)\."): r"ls.\1."},
            {"ls.1.w": 1, "ls.22": {"w": 2}},
        ),
        ({"m": {"n.gamma": 1}}, {re.compile("gamma$"): "weight"}, {"m": {"n.weight": 1}}),
        ([{"a": 1}], {"0.a": "0.b"}, [{"b": 1}]),
        (classes.Mapping(a=1, b=2), {"a": "c"}, classes.Mapping(c=1, b=2)),
        (argparse.Namespace(a=1), {"a": "b"}, argparse.Namespace(b=1)),
    ],
)
def test_rename(saved, rename, wanted):
    assert_same(edited(saved, rename=rename), wanted)


SHARED = {"x": 1}


@pytest.mark.parametrize(
    ("saved", "edits", "cause"),
    [
        ({"encoder.w": 1}, {"rename": {"enc": "e"}}, "nothing named 'enc'"),
        ({"a": 1}, {"rename": {re.compile("z"): "y"}}, "matches no path"),
        ({"a": 1}, {"rename": {re.compile("a"): r"\3"}}, "replacement"),
        ({"a.w": 1, "b": {"w": 2}}, {"rename": {"a": "b"}}, "would both be named 'b.w'"),
        ({"a": {"w": 1}}, {"rename": {"a": ""}}, "convert --key"),
        ({"a": [1]}, {"rename": {"a.0": "a.b"}}, "key is not text"),
        ({"a": SHARED, "b": SHARED}, {"rename": {"a.x": "a.y"}}, "shared object"),
        (net(), {"rename": {"head": "a.b"}}, "convert --rename"),
        ({"epoch": 1}, {"set": {"epochs": 2}}, "no value 'epochs'.*'epoch'"),
        ({"w": torch.ones(2)}, {"set": {"w": 2}}, "not a plain value"),
        ({"w": torch.ones(2)}, {"set": {"w": torch.ones(3)}}, r"float32\[2\].*float32\[3\]"),
        ({"n": torch.tensor(1)}, {"set": {"n": 0.5}}, "cannot hold 0.5"),
        ({"n": torch.tensor(1).half()}, {"set": {"n": 1e-9}}, "cannot hold"),
        ({"a": 1}, {"drop": "b"}, "matches nothing"),
        ({"a": 1}, {"add": {"a": "in.pt"}}, "'a' already"),
        ({"a.w": 1}, {"add": {"a": "in.pt"}}, "'a' already"),
        ({"a": 1}, {"add": {"a.b": "in.pt"}}, "not a mapping"),
        ({"a": 1}, {"add": {"b": "in.pt#c"}}, "nothing at the key 'c'"),
        ({"a": 1}, {}, "nothing to do"),
    ],
)
def test_a_wrong_edit_writes_nothing(saved, edits, cause, tmp_path):
    with pytest.raises(tk.UsageError, match=cause):
        edited(saved, **edits)
    assert [path.name for path in tmp_path.iterdir()] == ["in.pt"]


def test_a_rename_follows_into_the_versions_of_modules():
    state = edited({"model": net().state_dict()}, rename={"model.encoder": "model.body"})["model"]
    wanted = net("body").state_dict()
    assert (list(state), dict(state._metadata)) == (list(wanted), dict(wanted._metadata))


def test_a_whole_module_keeps_its_class_and_its_order():
    model = net().eval()
    renamed = edited(model, rename={"encoder": "body"})
    assert [name for name, _ in renamed.named_children()] == ["body", "head"]
    assert torch.equal(renamed(inputs := torch.rand(2, 3)), model(inputs))


def run(*names):
    torch.manual_seed(0)
    model = net(*names)
    return {"model": model, "optimizer": torch.optim.Adam(model.named_parameters())}


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(12.0).view(4, 3)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("rename", "names", "key"),
    [
        ({"model.encoder": "model.body"}, ["body"], "model"),
        (
            {"model.encoder": "model.head", "model.head": "model.encoder"},
            ["head", "encoder"],
            "model",
        ),
        ({re.compile("encoder"): "body", "model": "net"}, ["body"], "net"),
    ],
)
def test_an_edited_checkpointer_file_resumes(rename, names, key, tmp_path):
    old, new = run(), run(*names)
    step(**old)
    with tk.Checkpointer("old") as checkpointer:
        checkpointer.save(1, epoch=3, average=net(), **old)
    (tmp_path / "new").mkdir()
    name = "step-00000001.pt"
    tk.edit(f"old/{name}", f"new/{name}", rename=rename, set={"epoch": 0}, drop="average")
    restored = tk.Checkpointer("new").restore(**{key: new["model"]}, optimizer=new["optimizer"])
    assert restored.values == {"epoch": 0}
    step(**old)
    step(**new)
    assert_same(*(list(each["model"].state_dict().values()) for each in (old, new)))
    saved = torch.load(f"new/{name}")["optimizer"]["param_groups"][0]["param_names"]
    assert saved == [name for name, _ in new["model"].named_parameters()]


def test_set():
    groups = [{"lr": 0.1}, {"lr": torch.tensor(0.1)}]
    saved = {"epoch": 3, "args": argparse.Namespace(name="a"), "groups": groups, "betas": (1, 2)}
    values = {"epoch": 0, "args.name": "b", "groups.*.lr": 2, "betas": (0.9, 0.95)}
    assert_same(
        edited(saved, set=values),
        {
            "epoch": 0,
            "args": argparse.Namespace(name="b"),
            "groups": [{"lr": 2.0}, {"lr": torch.tensor(2.0)}],
            "betas": (0.9, 0.95),
        },
    )


def test_add_puts_a_state_dict_into_a_state_dict_by_dotted_names():
    model, donor = net(), net()
    torch.save({"model": donor}, "donor.pt")
    safetensors.torch.save_file(donor.state_dict(), "donor.safetensors")
    add = {"model.encoder": "donor.pt#model.encoder", "ema": "donor.safetensors"}
    loaded = edited({"model": model.state_dict(), "epoch": 1}, drop="model.encoder", add=add)
    (result := net()).load_state_dict(loaded["model"])
    assert_same(result.encoder.state_dict(), donor.encoder.state_dict())
    assert_same(result.head.state_dict(), model.head.state_dict())
    assert loaded["ema"].keys() == donor.state_dict().keys()


def test_add_at_the_top_and_to_safetensors():
    safetensors.torch.save_file({"a": torch.ones(1)}, "in.safetensors", {"note": "kept"})
    torch.save({"b": torch.zeros(1)}, "b.pt")
    tk.edit("in.safetensors", "out.safetensors", add={"": "b.pt", "c": ("b.pt", "")})
    with safetensors.safe_open("out.safetensors", "pt") as file:
        assert (sorted(file.keys()), file.metadata()) == (["a", "b", "c.b"], {"note": "kept"})
    torch.save({"n": {"m": 1}}, "plain.pt")
    with pytest.raises(tk.TensorkeepError, match="'p'"):
        tk.edit("in.safetensors", "bad.safetensors", add={"p": "plain.pt"})


def test_ties_and_unknown_classes_stay_without_torch():
    weight = torch.rand(4, 4)
    torch.save({"a": weight, "b": weight[1], "config": classes.Config()}, "in.pt")
    run_python("""
        from tests.formats.digests import block_torch
        block_torch()
        import tensorkeep as tk
        tk.edit("in.pt", "out.pt", rename={"a": "c"})
    """)
    loaded = torch.load("out.pt", weights_only=False)
    assert storage_id(loaded["c"]) == storage_id(loaded["b"])
    assert type(loaded["config"]) is classes.Config


def test_in_place_needs_force_and_stays_compressed(tmp_path):
    (path := tmp_path / "in.pt").write_bytes(gzip.compress(stock_dumps({"epoch": 1})))
    with pytest.raises(tk.UsageError, match="--force"):
        tk.edit(path, path, set={"epoch": 2})
    tk.edit(path, path, set={"epoch": 2}, force=True)
    assert tk.loads(gzip.decompress(path.read_bytes())) == {"epoch": 2}


def test_the_command(capsys, tmp_path):
    torch.save({"l1.w": torch.ones(1), "lr": 0.1, "on": False, "name": "a", "old": 1}, "in.pt")
    line = (
        r"--rename-regex '(?<=l)(\d)=ayer\1' --set lr=1e-4 --set on=true --set name=b=c --drop old"
    )
    assert main(shlex.split(f"edit in.pt {line} --dry-run")) == 0
    assert "lr    0.1 -> 0.0001" in capsys.readouterr().out
    assert len(list(tmp_path.iterdir())) == 1
    assert main(shlex.split(f"edit in.pt out.pt {line} --add more=in.pt#lr --json")) == 0
    assert json.loads(capsys.readouterr().out)["renamed"] == [{"old": "l1.w", "new": "layer1.w"}]
    wanted = {"layer1.w": torch.ones(1), "lr": 1e-4, "on": True, "name": "b=c", "more": 0.1}
    assert_same(torch.load("out.pt"), wanted)
    for wrong in ("--set lr", "--rename-regex '(=x'", "--set lr=1 --set lr=2"):
        assert main(shlex.split(f"edit in.pt bad.pt {wrong}")) == 2


def test_the_advice_for_a_short_name_passes_over_our_own_records(tmp_path):
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=torch.nn.Sequential(torch.nn.Linear(2, 2)))
    with pytest.raises(tk.UsageError, match=r"as in 'model\.0'"):
        tk.edit(tmp_path / "step-00000001.pt", tmp_path / "new.pt", rename={"0": "fc"})


def test_the_metadata_of_safetensors(tmp_path):
    src, dst = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    metadata = {"format": "pt", "ss_folder": "private", "ss_host": "private", "spec.title": "old"}
    safetensors.torch.save_file({"w": torch.ones(2), "v": torch.ones(1)}, src, metadata)
    options = [
        "--drop",
        "__metadata__.ss_*",
        "--drop",
        "v",
        "--set",
        "__metadata__.spec.title=1.10",
    ]
    assert main(["edit", str(src), str(dst), *options, "--set", "__metadata__.new=a b"]) == 0
    with safetensors.safe_open(dst, "pt") as file:
        assert file.metadata() == {"format": "pt", "spec.title": "1.10", "new": "a b"}
        assert file.keys() == ["w"]
    tk.edit(src, tmp_path / "b.pt", drop="__metadata__")
    assert b"private" not in (tmp_path / "b.pt").read_bytes()
    with pytest.raises(tk.UsageError, match="ss_hots"):
        tk.edit(src, drop="__metadata__.ss_hots", dry_run=True)
    with pytest.raises(tk.UsageError, match="only be set to text"):
        tk.edit(src, set={"__metadata__.step": 3}, dry_run=True)
