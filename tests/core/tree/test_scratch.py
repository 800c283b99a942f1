import collections
import io
import sys

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.core.tree.nodes import Call, Global
from tensorkeep.core.tree.paths import tensors_by_path
from tensorkeep.core.tree.scratch import PYTORCH_NAMES, without_scratch
from tensorkeep.files.places import open_sink
from tensorkeep.formats.opening import open_document
from tensorkeep.frameworks.capture import capture
from tensorkeep.interop.t7_writer import T7File
from tests.classes import Config, Pair, Tagged
from tests.support import ROOT, assert_same, corpus, stock_dumps, stock_loads, torchfile_load


class Caching(nn.Linear):
    _scratch_attributes = ("cache",)


class CachingMore(Caching):
    _scratch_attributes = "trace"


def saved_without_scratch(obj):
    return stock_loads(tk.dumps(obj, drop_scratch=True), weights_only=False)


def dropped(obj):
    return [visit.path for visit in without_scratch(capture(obj)).removed]


def test_a_cached_batch_goes_from_the_file_and_stays_in_the_model():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval()
    model[0].output = batch = torch.randn(4000, 8, dtype=torch.float64)
    data = tk.dumps(model, drop_scratch=True)
    loaded = stock_loads(data, weights_only=False)
    assert len(data) < 10_000 < len(tk.dumps(model))
    assert (loaded[0].output.shape, loaded[0].output.dtype) == ((0,), torch.float64)
    assert_same(loaded.state_dict(), model.state_dict())
    assert model[0].output is batch


def test_tensors_go_from_containers_whose_structure_stays():
    model = nn.Linear(2, 2)
    one = torch.ones(3)
    model.outputs = [one, {"a": (one, 5)}, Pair(one, "x"), collections.defaultdict(list, b=[one])]
    model.output = one.as_subclass(Tagged)
    loaded, none = saved_without_scratch(model), torch.ones(0)
    expected = [none, {"a": (none, 5)}, Pair(none, "x"), collections.defaultdict(list, b=[none])]
    assert_same(loaded.outputs, expected)
    assert (type(loaded.output), loaded.output.shape) == (Tagged, (0,))


def test_nothing_is_guessed():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("output", "a", "b", "c", "d")})
    model.mask = torch.ones(50)
    model.computed = model["a"].weight * 2
    model["a"].output = nn.Parameter(torch.ones(3))
    model["b"].register_buffer("output", torch.ones(3))
    model["c"].output = [nn.Linear(2, 2), nn.Parameter(torch.ones(3))]
    model["d"].output = Config(lr=torch.ones(3))
    obj = {"model": model, "output": torch.ones(3), "config": Config()}
    obj["config"].output = torch.ones(3)
    assert tk.dumps(obj, drop_scratch=True) == tk.dumps(obj)


def test_what_scratch_shares_with_others_stays_whole_for_them():
    model = nn.Linear(2, 2)
    model.kept = model.outputs = [torch.ones(3)]
    model.output = model.weight.detach()
    loaded = saved_without_scratch(model)
    assert (loaded.outputs[0].shape, loaded.output.shape) == ((0,), (0,))
    assert_same([loaded.kept, loaded.weight], [model.kept, model.weight])


def test_a_shared_module_and_a_cycle_keep_their_identity():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, layer)
    layer.output = {"owner": model, "value": torch.ones(3)}
    loaded = saved_without_scratch(model)
    assert loaded[0] is loaded[1]
    assert loaded[0].output["owner"] is loaded
    assert loaded[0].output["value"].shape == (0,)


def test_a_class_declares_scratch_for_itself_and_its_subclasses():
    model = nn.Sequential(Caching(2, 2), CachingMore(2, 2))
    for layer in model:
        layer.cache, layer.trace = torch.ones(3), torch.ones(3)
    assert dropped(model) == ["0.cache", "1.cache", "1.trace"]


def test_only_an_instance_declaration_reaches_a_reader_without_the_class(monkeypatch):
    model = Caching(2, 2)
    model.cache, model.own = torch.ones(3), torch.ones(3)
    model._scratch_attributes = ["own"]
    data = stock_dumps(model)
    monkeypatch.delitem(sys.modules, __name__)
    with open_document(io.BytesIO(data)) as document:
        assert [visit.path for visit in without_scratch(document.tree).removed] == ["own"]
    assert __name__ not in sys.modules


def lua(name, **fields):
    return Call(Global.parse(name), "new", state=capture(fields))


def test_torch7_layers_lose_their_own_buffers_and_no_others():
    def filled(*names):
        return {name: torch.ones(3) for name in ("output", "gradInput", *names)}

    layers = [
        lua("nn.SpatialConvolution", **filled("weight", "gradWeight", "finput", "noise")),
        lua("cudnn.SpatialBatchNormalization", **filled("running_std", "std", "save_mean")),
        lua("nn.Dropout", **filled("noise")),
        lua("MyLayer", **filled("std", "indices")),
        lua("MyData", output=torch.ones(3)),
    ]
    net = lua("nn.ConcatTable", output=[torch.ones(3, dtype=torch.float64)], modules=layers)
    tensors = tensors_by_path(without_scratch(net).tree)
    assert [path for path, tensor in tensors.items() if tensor.nbytes] == [
        *("modules.0.weight", "modules.0.gradWeight", "modules.0.noise"),
        *("modules.1.running_std", "modules.3.std", "modules.3.indices", "modules.4.output"),
    ]
    assert tensors["output.0"].dtype.name == "float64"


@pytest.mark.parametrize("entry", corpus(lambda entry: "gmodule" in entry["name"]))
def test_a_real_graph_is_cleared_as_torchfile_sees_it(entry, tmp_path):
    with open_document(entry["file"]) as document:
        for call in document.table.others:  # as if it had run
            if type(call) is Call and call.name.startswith("nn."):
                call.state["output"] = capture(torch.ones(3))
            elif type(call) is Call and "module" in dict(call.entries):
                call.entries.append(("gradOutputBuffer", capture(torch.ones(2))))
        for name, tree in (("a", document.tree), ("b", without_scratch(document.tree).tree)):
            with open_sink(tmp_path / name) as sink:
                T7File(tree).write(sink)
    before, after = (torchfile_load(tmp_path / name, use_list_heuristic=False) for name in "ab")

    def arrays(net, keys):
        found = []
        for node in net[b"forwardnodes"].values():
            data = node[b"data"]
            for holder in (data, getattr(data.get(b"module"), "_obj", {})):
                for value in (holder[key] for key in keys if key in holder):
                    found += value.values() if isinstance(value, dict) else [value]
        return [array.tolist() for array in found if array.size]

    scratch = (b"output", b"gradInput", b"input", b"gradOutputBuffer")
    assert {len(array) for array in arrays(before, scratch)} == {2, 3}
    assert not arrays(after, scratch)
    assert arrays(after, (b"weight", b"bias")) == arrays(before, (b"weight", b"bias"))


def test_the_manual_lists_every_conventional_name():
    manual = (ROOT / "docs" / "command-line.md").read_text()
    assert [name for name in PYTORCH_NAMES if f"`{name}`" not in manual] == []


def test_a_traced_module():
    model = torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(1, 1)))
    model.output = torch.ones(100_000)
    assert len(tk.dumps(model, drop_scratch=True)) < 10_000
