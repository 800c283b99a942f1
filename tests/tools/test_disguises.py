"""Tensors, modules and containers behind a library's own code keep their shapes and names."""

import io
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tests.support import assert_same, run_python, stock_dumps

pytestmark = pytest.mark.filterwarnings(
    "ignore::tensorkeep.OpaqueWarning", "ignore:TypedStorage is deprecated"
)
VALUES = torch.arange(12.0).reshape(3, 4)[1:, 1:]


def from_type(function, kind, args, attributes):
    return function(*args).as_subclass(kind)


def from_view(kind, *args):
    return torch._utils._rebuild_tensor_v2(*args).as_subclass(kind)


def from_tensor(kind, tensor):
    return tensor.as_subclass(kind)


def from_bytes(storage, scheme): ...


def from_description(meta):
    module = Persistent.__new__(Persistent)
    vars(module).update(meta["state"])
    return module


class Disguised(torch.Tensor):
    def plain(self):
        return self.as_subclass(torch.Tensor)


class AsFastai(Disguised):
    def __reduce_ex__(self, protocol):
        function, args = self.plain().__reduce_ex__(protocol)
        return from_type, (function, AsFastai, args, {})


class AsOldFastai(Disguised):
    def __reduce_ex__(self, protocol):
        return from_view, (AsOldFastai, *self.plain().__reduce_ex__(protocol)[1])


class AsArgument(Disguised):
    def __reduce_ex__(self, protocol):
        return from_tensor, (AsArgument, self.plain())


class Unknown:
    def __reduce__(self):
        return from_bytes, (torch.ones(4).untyped_storage(), "packed")


class Persistent(nn.Sequential):
    """As StyleGAN's modules are."""

    def __reduce__(self):
        return from_description, ({"version": 6, "source": "...", "state": dict(vars(self))},)


class Wrapper(torch.Tensor):
    def __new__(cls, **parts):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, VALUES.shape, dtype=VALUES.dtype)
        vars(wrapper).update(parts)
        return wrapper

    def __init__(self, **parts): ...

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


@pytest.fixture
def saved(tmp_path):
    def save(obj, dumps=stock_dumps):
        (tmp_path / "source").write_bytes(dumps(obj))
        return tmp_path / "source"

    return save


def listed(path):
    return {each.path: each.shape for each in tk.inspect(path).tensors}


def converted(path, **options):
    report = tk.convert(path, path.with_name("out.safetensors"), force=True, **options)
    return safetensors.torch.load_file(path.with_name("out.safetensors")), report


@pytest.mark.parametrize("kind", [AsFastai, AsOldFastai, AsArgument])
def test_a_tensor_behind_a_function(kind, saved, tmp_path):
    path = saved({"weight": VALUES.as_subclass(kind)})
    assert listed(path) == {"weight": (2, 3)}
    assert_same(converted(path)[0], {"weight": VALUES})
    model = nn.Linear(3, 2, bias=False)
    tk.load_into(model, path)
    assert torch.equal(model.weight, VALUES)

    assert_same(tk.load(path, weights_only=False), torch.load(path, weights_only=False))
    tk.save(tk.load(path), tmp_path / "inert.pt")
    tk.save({"weight": VALUES.as_subclass(kind)}, tmp_path / "live.pt")
    tk.shrink(path, tmp_path / "half.pt", dtype="float16")
    for name, want in {"inert": VALUES, "live": VALUES, "half": VALUES.half()}.items():
        got = torch.load(tmp_path / f"{name}.pt", weights_only=False)["weight"]
        assert type(got) is kind
        assert_same(got.plain(), want)


def test_a_tensor_with_a_number_beside_it_does_not_take_the_name(saved):
    scaled = type("Scaled", (), {"__reduce__": lambda _: (from_tensor, (0.5, VALUES))})
    assert listed(saved({"w": scaled()})) == {"w.1": (2, 3)}


def test_bytes_of_unknown_meaning_are_left_out_only_on_request(saved):
    path = saved({"w": Unknown(), "b": VALUES})
    with pytest.raises(tk.UsageError, match="from_bytes knows what its 16 B"):
        converted(path)
    assert list(converted(path, drop="w")[0]) == ["b"]


def test_a_module_behind_a_function(saved, tmp_path):
    def make():
        return Persistent(OrderedDict(block=Persistent(nn.Linear(4, 4), nn.BatchNorm1d(4))))

    model, other = make(), make()
    path = saved({"G_ema": model}, pickle.dumps)
    assert list(listed(path)) == [f"G_ema.{name}" for name in model.state_dict()]
    assert converted(path, key="G_ema")[0].keys() == model.state_dict().keys()
    assert list(tk.load(path)["G_ema"].state_dict()) == list(model.state_dict())
    tk.load_into(other, path)
    assert_same(other.state_dict(), model.state_dict())
    tk.shrink(path, tmp_path / "half.pt", dtype="float16")
    got = torch.load(tmp_path / "half.pt", weights_only=False)["G_ema"]
    assert_same(got.state_dict(), model.half().state_dict())


def test_a_wrapper_of_one_tensor_stands_for_it(saved):
    path = saved({"w": Wrapper(inner=VALUES, label="x")})
    assert listed(path) == {"w": (2, 3)}
    assert_same(converted(path)[0], {"w": VALUES})


@pytest.mark.parametrize("scale", [torch.ones(2), 0.5])
def test_a_wrapper_of_several_parts_says_what_they_make(scale, saved):
    model = nn.Module()
    model._buffers["w"] = Wrapper(codes=VALUES, scale=scale)
    tensors, report = converted(saved(model))
    assert_same(tensors["w.codes"], VALUES)
    (missing,) = (each for each in report.left_out if each.is_tensor)
    assert (missing.path, "make a float32[2, 3]" in missing.reason) == ("w", True)


def test_a_subclass_that_holds_no_tensor_is_refused_in_words(saved, tmp_path):
    class Hollow:
        def __reduce_ex__(self, protocol):
            return torch._tensor._rebuild_from_type_v2, (list, Wrapper, (), {})

    path = saved({"hollow": Hollow(), "w": VALUES})
    with pytest.raises(tk.UnsavableError, match="has a list in the place of its tensor"):
        tk.shrink(path, tmp_path / "small.pt")
    assert not (tmp_path / "small.pt").exists()
    tk.shrink(path, tmp_path / "small.pt", drop="hollow")
    assert_same(torch.load(tmp_path / "small.pt"), {"w": VALUES})


def test_a_tensordict_has_the_names_of_its_state_dict(saved, tmp_path):
    tensordict = pytest.importorskip("tensordict")
    model, other = (nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1)) for _ in range(2))
    want = dict(model.state_dict())
    path = saved(tensordict.TensorDict(want).unflatten_keys("."))
    assert listed(path).keys() == want.keys()
    tk.convert(path, tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True), want)
    assert converted(path, key="1")[0].keys() == {"weight", "bias"}
    assert_same(tk.load(path)["0"]["bias"], want["0.bias"])
    tk.load_into(other, path)
    assert_same(other.state_dict(), model.state_dict())
    tk.shrink(path, tmp_path / "less.pt", drop="1")
    assert list(torch.load(tmp_path / "less.pt", weights_only=False).keys()) == ["0"]


def test_an_omegaconf_config_reads_as_a_mapping(saved, tmp_path):
    omegaconf = pytest.importorskip("omegaconf").OmegaConf
    plain = {"lr": 0.1, "net": {"sizes": [1, {"wide": True}], "name": "${lr}"}, "no": None, "e": {}}
    path = saved({"cfg": omegaconf.create(plain), "w": VALUES})
    values = tk.inspect(path).values
    assert (values["cfg.lr"], values["cfg.net.sizes.1.wide"]) == (0.1, True)
    assert not any("_metadata" in name or "_val" in name for name in values)

    loaded = tk.load(path)
    config = loaded["cfg"]
    assert list(config) == list(plain)
    assert (config.lr, config["net"].sizes[1].wide, config.net.name) == (0.1, True, "${lr}")
    assert (len(config.net.sizes), config.get("no", 1), dict(config.e)) == (2, None, {})
    config.lr = 0.5
    assert omegaconf.to_container(_trusted(tk.dumps(loaded))["cfg"]) == plain | {"lr": 0.5}

    tk.edit(path, tmp_path / "edited.pt", set={"cfg.lr": 0.2})
    assert [each.path for each in tk.diff(path, tmp_path / "edited.pt").differences] == ["cfg.lr"]
    assert _trusted((tmp_path / "edited.pt").read_bytes())["cfg"].net.name == 0.2


def test_an_array_of_objects_reads_as_what_it_holds(saved):
    rows = np.array([None, {"w": VALUES}], object)
    assert list(listed(saved({"one": np.array({"w": VALUES}), "rows": rows}))) == [
        "one.w",
        "rows.1.w",
    ]


def test_a_dill_file_shrinks_and_its_classes_still_work(tmp_path):
    pytest.importorskip("dill")
    code = """
        import sys, dill, torch
        from torch import nn
        import tensorkeep as tk

        def double(x):
            return 2 * x

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.fc = nn.Linear(4, 4)

            def forward(self, x):
                return double(super().__getattr__("fc")(x)) + isinstance(self, Net)

        net, x = Net(), torch.ones(4)
        source, small, again = (f"{sys.argv[1]}/{name}.pt" for name in "abc")
        for dill.settings["recurse"] in (False, True):
            torch.save({"net": net, "junk": torch.ones(9)}, source, pickle_module=dill)
            print(tk.shrink(source, small, drop="junk", force=True))
            tk.shrink(small, again, force=True)
            want = torch.load(source, weights_only=False)["net"](x)
            for got in (torch.load(again, weights_only=False), tk.load(again, weights_only=False)):
                assert list(got) == ["net"] and type(got["net"]) is not Net
                assert torch.equal(got["net"](x), want)
    """
    assert "Distrust" not in run_python(code, tmp_path)


def test_a_call_that_completes_nothing_is_still_refused(tmp_path):
    (tmp_path / "a").write_bytes(b"\x80\x02cm\nC\n)Rcbuiltins\nsetattr\n(cos\nsep\nNNtR0.")
    with pytest.raises(tk.UsageError, match="for the effect alone"):
        tk.shrink(tmp_path / "a", tmp_path / "b.pt")


def _trusted(data):
    return torch.load(io.BytesIO(data), weights_only=False)
