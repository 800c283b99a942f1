"""`delta`, `apply` and `load_into` with a delta. Stock torch and safetensors read the results."""

import copy
import hashlib
import io
import itertools
import json
import os
import struct
import zipfile
import zlib

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.main import main
from tests.formats.tka.decoder import Decoder
from tests.recipes import follow
from tests.support import ROOT, assert_same, bits, needs_cuda, run_python, storage_id


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def nudged(tensor, share=0.01):
    """With the lowest bit of some elements flipped, and the same strides."""
    changed = tensor.detach().clone()
    lowest = changed.view(getattr(torch, f"int{8 * tensor.element_size()}"))
    lowest ^= (torch.rand(tensor.shape) < share).to(lowest)
    return changed


def round_trip(base, new):
    torch.save(base, "base.pt")
    torch.save(new, "new.pt")
    report = tk.delta("base.pt", "new.pt", "delta.pt", force=True)
    tk.apply("base.pt", "delta.pt", "out.pt", force=True)
    assert_same(got := torch.load("out.pt", weights_only=False), new)
    return got, report


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1100, 512), nn.Linear(512, 1100, bias=False)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
        self.norms = nn.Sequential(nn.BatchNorm1d(16), nn.BatchNorm1d(16))


def trained(model):
    model = copy.deepcopy(model)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.copy_(nudged(tensor, 0.01 if tensor.numel() > 100 else 0.7))
    return model


def cloned(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


@settings(max_examples=30)
@given(
    dtype=st.sampled_from(
        ["bfloat16", "float32", "float64", "int8", "int64", "complex128", "float8_e5m2"]
    ),
    count=st.sampled_from([0, 1, 2, 255, 256, 257, 70_000]),
    share=st.sampled_from([0, 0.0002, 0.01, 0.24, 0.3, 1]),
    seed=st.integers(0, 99),
)
def test_any_bits_come_back(dtype, count, share, seed):
    dtype, random = getattr(torch, dtype), np.random.default_rng(seed)
    old, new = random.integers(0, 256, (2, count, dtype.itemsize), np.uint8)
    new = np.where(random.random((count, 1)) < share, new, old)
    sides = (torch.tensor(side.reshape(-1)) for side in (old, new))
    round_trip(
        *({"w": side.view(dtype) if count else torch.empty(0, dtype=dtype)} for side in sides)
    )


@pytest.mark.parametrize("at", [0, 254, 255, 256, 509, 510, 2**20 - 1, 2**20, 2**20 + 4])
def test_one_change_at_the_edge_of_a_gap_or_a_chunk(at):
    new = (old := torch.ones(2**20 + 5).bfloat16()).clone()
    new[at] = -0.0
    assert round_trip(old, new)[1].file_bytes < 2500


def test_everything_else_is_carried_and_stays_small():
    weight, flat, wide = torch.randn(300, 200), torch.randn(50_000), torch.randn(200, 200)

    def tree(weight, flat, **more):
        quantized = torch.quantize_per_channel(
            weight[:9], torch.ones(9), torch.zeros(9), 0, torch.qint8
        )
        return {
            "w": weight, "tied": weight, "turned": weight.T, "row": weight[3],
            "halves": list(flat.split(25_000)), "array": flat.numpy().copy(),
            "sparse": weight[:5].relu().to_sparse(), "quantized": quantized,
            "columns": torch.randn(4, 6).chunk(2, 1), "repeated": torch.randn(3).expand(9, 3),
            "meta": torch.empty(3, device="meta"), "layer": nn.Linear(2, 2), **more,
        }  # fmt: skip

    base = tree(weight, flat, step=1, gone=torch.ones(2), grown=wide, cast=wide, turn=wide)
    new = tree(
        nudged(weight), nudged(flat), step=2, added=torch.arange(5), name=b"\xff",
        grown=torch.cat([wide, torch.randn(1, 200)]), cast=nudged(wide.bfloat16()),
        turn=wide.T.contiguous().T,
    )  # fmt: skip
    got, report = round_trip(base, new)
    assert len({storage_id(got[name]) for name in ("w", "tied", "turned", "row")}) == 1
    assert storage_id(got["halves"][0]) == storage_id(got["halves"][1])
    assert got["turn"].stride() == (1, 200)
    assert (report.added, report.removed) == (["added"], ["gone"])
    assert "grown" in report.changed
    assert "turn" not in report.changed
    assert report.file_bytes < 14_000 < report.new_bytes / 50


@pytest.mark.parametrize(("update", "share", "least"), [(2e-7, 0.0086, 150), (1e-6, 0.033, 50)])
def test_a_step_of_bfloat16_weights_is_small(update, share, least):
    master = 0.02 * torch.randn(4, 1 << 20)
    old, new = master.bfloat16(), (master + update * torch.randn_like(master)).bfloat16()
    assert (old != new).float().mean() == pytest.approx(share, rel=0.05)
    tk.delta({"w": old}, {"w": new}, "delta.pt")
    assert new.nbytes / os.path.getsize("delta.pt") > least


def test_the_file_comes_back_byte_for_byte_and_the_delta_is_repeatable():
    new = trained(old := Net())
    tk.save(old.state_dict(), "base.pt")
    tk.save(new.state_dict(), "new.pt")
    tk.delta("base.pt", "new.pt", "delta.pt")
    tk.delta(old, new, "live.pt")
    tk.apply(old, "delta.pt", "out.pt")
    content = {name: open_bytes(f"{name}.pt") for name in ("new", "out", "delta", "live")}
    assert content["out"] == content["new"]
    assert content["delta"] == content["live"]


def open_bytes(path):
    with open(path, "rb") as file:
        return file.read()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["embed.weight"][-1, -1].neg_(), "'embed.weight' has other values"),
        (lambda s: s["frozen"][0].neg_(), "'frozen' has other values"),
        (lambda s: s["dropped"][0].neg_(), "'dropped' has other values"),
        (lambda s: s.update(frozen=s["dropped"], dropped=s["frozen"]), "has other values"),
        (lambda s: s.update(frozen=s["frozen"].half()), r"is float16\[4\], and not float32\[4\]"),
        (lambda s: s.pop("frozen"), "'frozen' is missing"),
    ],
)
def test_a_wrong_base_is_refused(spoil, message):
    base = {**(model := Net()).state_dict(), "frozen": torch.randn(4), "dropped": torch.randn(4)}
    tk.delta(base, {**trained(model).state_dict(), "frozen": base["frozen"]}, "delta.pt")
    spoil(base)
    torch.save(base, "wrong.pt")
    for dry_run in (True, False):
        with pytest.raises(tk.MismatchError, match=rf"wrong\.pt is not its base: .*{message}"):
            tk.apply("wrong.pt", "delta.pt", "out.pt", dry_run=dry_run)
    assert sorted(os.listdir()) == ["delta.pt", "wrong.pt"]


def test_a_base_may_have_another_format_prefix_and_ties():
    new = trained(old := Net())
    tk.delta(old, {f"module.{name}": value for name, value in cloned(new).items()}, "delta.pt")
    assert os.path.getsize("delta.pt") < 12_000  # the copy of the tie is not coded again
    state = {name: value.contiguous() for name, value in old.state_dict().items()}
    del state["head.weight"]
    safetensors.torch.save_file(state, "base.safetensors")
    tk.apply("base.safetensors", "delta.pt", "out.pt")
    assert_same(torch.load("out.pt"), {f"module.{n}": v for n, v in cloned(new).items()})


def test_a_base_with_further_tensors_is_used_and_never_replaced():
    base = {"w": torch.randn(9)}
    tk.delta(base, new := {**base, "added": torch.randn(2)}, "delta.pt")
    torch.save({**base, "mask": torch.ones(3)}, "base.pt")
    assert "also has 'mask'" in str(tk.apply("base.pt", "delta.pt", "out.pt"))
    assert_same(torch.load("out.pt"), new)
    with pytest.raises(tk.MismatchError, match="would lose 'mask'"):
        tk.apply("base.pt", "delta.pt", "base.pt", force=True)
    with pytest.raises(tk.MismatchError, match="already applied"):
        tk.apply("out.pt", "delta.pt", "again.pt")


def test_in_place_and_twice():
    new = trained(old := Net())
    torch.save(old.state_dict(), "model.pt")
    tk.delta(old, new, "delta.pt")
    with pytest.raises(tk.UsageError, match="--force"):
        tk.apply("model.pt", "delta.pt", "model.pt")
    tk.apply("model.pt", "delta.pt", "model.pt", force=True)
    with pytest.raises(tk.MismatchError, match="already applied"):
        tk.apply("model.pt", "delta.pt", "model.pt", force=True)
    assert_same(torch.load("model.pt"), new.state_dict())


def folder_of(name, model, config, vocabulary="a\n" * 5000):
    os.mkdir(name)
    state = {key: value.contiguous() for key, value in cloned(model).items()}
    homes = {key: f"model-0000{1 + ('norm' in key)}-of-00002.safetensors" for key in sorted(state)}
    for shard in set(homes.values()):
        part = {key: state[key] for key in state if homes[key] == shard}
        safetensors.torch.save_file(part, f"{name}/{shard}", {"format": "pt", "by": name})
    files = {"model.safetensors.index.json": json.dumps({"weight_map": homes})}
    for file, text in {**files, "config.json": json.dumps(config), "vocab.txt": vocabulary}.items():
        with open(f"{name}/{file}", "w") as opened:
            opened.write(text)


def test_a_folder_comes_back_with_its_shards_and_files(capsys):
    new = trained(old := Net())
    folder_of("base", old, {"size": 1})
    folder_of("new", new, {"size": 2})
    assert main(["delta", "base", "new", "-o", "delta.pt", "--dry-run", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)
    assert not os.path.exists("delta.pt")
    assert "embed.weight" in planned["changed"]
    assert main(["delta", "base", "new", "-o", "delta.pt"]) == 0
    assert planned["file_bytes"] == os.path.getsize("delta.pt")
    assert main(["apply", "base", "delta.pt", "-o", "out", "--dry-run"]) == 0
    assert not os.path.exists("out")
    assert main(["apply", "base", "delta.pt", "-o", "out"]) == 0
    assert sorted(os.listdir("out")) == sorted(os.listdir("new"))
    for name in os.listdir("new"):
        if name.endswith(".safetensors"):
            assert_same(*(safetensors.torch.load_file(f"{at}/{name}") for at in ("out", "new")))
            assert safetensors.safe_open(f"out/{name}", "pt").metadata()["by"] == "new"
        elif "index" not in name:
            assert open_bytes(f"out/{name}") == open_bytes(f"new/{name}")

    folder_of("other", old, {"size": 1}, "b\n" * 5000)
    with pytest.raises(tk.MismatchError, match=r"vocab\.txt"):
        tk.apply("other", "delta.pt", "wrong")

    tk.delta(old, new, "live.pt")  # has no folder, and so takes the base's
    tk.apply("base", "live.pt", "base", force=True)
    assert sorted(os.listdir("base")) == sorted(os.listdir("new"))
    assert not tk.diff("base", "new").differences


def test_no_torch_is_needed():
    code = """
        import sys; sys.modules["torch"] = None
        import ml_dtypes, numpy as np, tensorkeep as tk
        old = np.random.default_rng(0).normal(size=99_000).astype(ml_dtypes.bfloat16)
        new = old.copy(); new[5] = 7
        assert tk.delta({"w": old}, {"w": new}, "delta.pt").file_bytes < 2500
        tk.apply({"w": old}, "delta.pt", "out.safetensors")
        assert tk.load("out.safetensors", framework="numpy")["w"].tobytes() == new.tobytes()
    """
    run_python(code)


def decoded_as_the_page_says(path, base):
    """The bytes of each storage. Planes are read by the archive's second decoder."""
    delta = {key: np.asarray(value).tobytes() for key, value in torch.load(path).items()}
    index, by_digest = json.loads(zstandard.decompress(delta["index"])), {}
    for name, tensor in base.items():
        data, shape = bits(tensor), ",".join(map(str, tensor.shape))
        chunks = (data[at : at + 2**21] for at in range(0, len(data), 2**21))
        sums = b"".join(struct.pack("<II", zlib.crc32(c), zlib.adler32(c)) for c in chunks)
        digest = f"{str(tensor.dtype)[6:]}[{shape}] {hashlib.sha256(sums).hexdigest()[:16]}"
        assert index["base"][name] == digest
        by_digest[digest] = tensor
    for storage in index["storages"]:
        ((size, dtype, digest, axes, ends, crcs),) = storage["parts"]
        old = bits(by_digest[digest].permute(axes)) if digest else b""
        if digest and not digest.startswith(dtype):  # from float32 to float16
            wide = np.frombuffer(old, "<u4").astype(np.int64)
            m = ((wide & 2**31 - 1) - (127 - 15 << 23)).clip(0)
            old = (
                ((wide >> 31 << 15) + (m + 2**12 - 1 + (m >> 13 & 1) >> 13)).astype("<u2").tobytes()
            )
        data = bytearray(old[:size].ljust(size, b"\0"))
        for number, (start, end) in enumerate(itertools.pairwise(ends)):
            chunk = memoryview(data)[number * 2**21 :][: 2**21]
            if start < end:
                change_as_the_page_says(io.BytesIO(delta["chunks"][start:end]), chunk)
            assert zlib.crc32(chunk) == crcs[number]
        yield bytes(data)


def change_as_the_page_says(coded, chunk):
    read_plane = Decoder((ROOT / "tests/formats/tka/version-1.tka").read_bytes())._plane
    transform, width, count = struct.unpack("<BBI", coded.read(6))
    values = np.frombuffer(chunk, f"<u{width}")
    chosen, at = [] if count else range(len(values)), 0
    for gap in map(int, read_plane(coded, count) if count else ()):
        chosen += [at + gap] * (gap < 255)
        at += gap + (gap < 255)
    (bias,) = struct.unpack("<Q", coded.read(8)) if transform == 2 else (0,)
    planes = [read_plane(coded, len(chosen)) for _ in range(width)]
    for at, *parts in zip(chosen, *planes, strict=True):
        r = int.from_bytes(bytes(parts), "little")
        value = [r, r >> 1 | r << 8 * width - 1, r + bias + int(values[at])][transform]
        values[at] = value % 256**width


def sides_of_version_1():
    """Made without a random generator, whose numbers a new torch might change."""
    noise = (torch.arange(1_100_000) ** 2 % 65_521 - 32_000).float() / 65_536
    base = {"long": noise.bfloat16(), "dense": noise[:900] / 3, "cast": noise[900:1900] / 3}
    base |= {"turned": noise[:600].reshape(20, 30), "grown": noise[-300:].half()}
    new = {name: tensor.clone() for name, tensor in base.items()}
    new["long"][torch.arange(1048) ** 2] *= -1.01
    new |= {"dense": base["dense"] * 1.001, "cast": base["cast"].half(), "step": 7}
    new |= {"turned": base["turned"].T.contiguous().T, "grown": noise[-300:].half().repeat(2)}
    return base, new | {"added": noise[500:700].double(), "counts": torch.arange(99)}


def test_version_1_is_read_for_good_and_as_its_page_says():
    base, new = sides_of_version_1()
    tk.delta(base, new, "today.pt")
    for path in (ROOT / "tests/formats/delta-version-1.pt", "today.pt"):
        tk.apply(base, path, "out.pt", force=True)
        assert_same(torch.load("out.pt"), new)
        stored = (t.T if name == "turned" else t for name, t in new.items() if name != "step")
        assert [*decoded_as_the_page_says(path, base)] == [*map(bits, stored)]


def test_a_delta_is_no_model():
    tk.delta(model := Net(), trained(model), "delta.pt")
    loaded = torch.load("delta.pt", weights_only=True)
    with pytest.raises(RuntimeError, match="tensorkeep_delta"):
        model.load_state_dict(loaded)
    assert "It is a delta" in str(tk.inspect("delta.pt"))
    for wrong in (
        lambda: tk.convert("delta.pt", "model.safetensors"),
        lambda: tk.average(["delta.pt", "delta.pt"], "mean.pt"),
        lambda: tk.delta(model, "delta.pt", "again.pt"),
    ):
        with pytest.raises(tk.UsageError, match="It is a delta"):
            wrong()


def test_wrong_usage():
    torch.save({"w": torch.ones(2)}, "base.pt")
    tk.delta("base.pt", {"w": torch.zeros(2)}, "delta.pt")
    for wrong, message in (
        (lambda: tk.delta("base.pt", {}, "delta.pt"), "exists already"),
        (lambda: tk.delta("base.pt", {}, "base.pt", force=True), "what it is made from"),
        (lambda: tk.delta("base.pt", {}, "delta.safetensors"), r"is a \.pt file"),
        (lambda: tk.apply("base.pt", "delta.pt", "out.pt", scale=2), "cannot be scaled"),
    ):
        with pytest.raises(tk.UsageError, match=message):
            wrong()
    assert sorted(os.listdir()) == ["base.pt", "delta.pt"]


def flip_a_bit(path, record):
    with zipfile.ZipFile(path) as archive:
        content = archive.read(next(n for n in archive.namelist() if n.endswith(record)))
    data = bytearray(open_bytes(path))
    data[data.index(content) + len(content) - 1] ^= 1
    with open(path, "wb") as file:
        file.write(data)


def test_damage_is_found_before_anything_changes():
    new = trained(model := Net())
    before = cloned(model)
    torch.save(new.state_dict(), "new.pt")
    tk.delta(model, "new.pt", "delta.pt")
    flip_a_bit("delta.pt", "data/2")
    with pytest.raises(tk.CorruptError, match=r"delta\.pt"):
        tk.load_into(model, "delta.pt")
    assert_same(cloned(model), before)
    flip_a_bit("new.pt", "data/0")
    for sides in ((model, "new.pt"), ("new.pt", model)):
        with pytest.raises(tk.CorruptError, match=r"new\.pt.*embed\.weight"):
            tk.delta(*sides, "other.pt")


def recoded(tensor, old, new):
    data = zstandard.decompress(tensor.numpy().tobytes())
    assert old in data
    return torch.tensor(list(zstandard.compress(data.replace(old, new))), dtype=torch.uint8)


def test_a_delta_that_was_written_wrong_gives_no_file():
    new = trained(old := Net())
    folder_of("new", new, {})
    tk.delta(old, "new", "delta.pt")
    delta = torch.load("delta.pt")
    for change, error in (
        ({"tensorkeep_delta": 2}, "Upgrade"),
        ({"index": recoded(delta["index"], b"storages", b"nothing")}, "malformed"),
        ({"pickle": recoded(delta["pickle"], b"vocab.txt", b"../ab.txt")}, "leads out"),
        ({"chunks": delta["chunks"][:-1]}, "malformed"),
        *(({"chunks": nudged(delta["chunks"], 0.003)}, None) for _ in range(10)),
    ):
        torch.save(delta | change, "bad.pt")
        with pytest.raises((tk.CorruptError, tk.FormatError), match=error):
            tk.apply(old, "bad.pt", "out/")
        assert not os.path.exists("out")


@pytest.mark.parametrize("state_of", [nn.Module.state_dict, cloned])
@pytest.mark.parametrize("given_as", [str, torch.load])
def test_a_live_model_changes_in_place(state_of, given_as):
    new = trained(model := Net())
    tk.delta(*({"model": state_of(m), "adam": torch.randn(3)} for m in (model, new)), "delta.pt")
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    version = model.embed.weight._version
    report = tk.load_into(model, given_as("delta.pt"))
    assert_same(model.state_dict(), new.state_dict())
    assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]
    assert report.key == "model"
    assert model.embed.weight._version > version
    with pytest.raises(tk.MismatchError, match="already applied"):
        tk.load_into(model, "delta.pt")
    assert_same(model.state_dict(), new.state_dict())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model, new: model.norms[1].bias.data[-1].add_(1), "'norms.1.bias' has other"),
        (lambda model, new: new.pop("conv.bias"), "lacks 'conv.bias'"),
        (lambda model, new: new.update(more=torch.ones(1)), "has no 'more'"),
        (lambda model, new: new.update({"conv.bias": torch.ones(3)}), "size mismatch"),
        (lambda model, new: new.update({"conv.bias": torch.ones(16).half()}), "float16"),
        (lambda model, new: new["head.weight"][-1, -1].add_(1), "one tensor in the model"),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(spoil, message):
    base, new = cloned(model := Net()), cloned(trained(model))
    spoil(model, new)
    tk.delta(base, new, "delta.pt")
    before = cloned(model)
    with pytest.raises(tk.MismatchError, match=message):
        tk.load_into(model, "delta.pt")
    assert_same(cloned(model), before)
    with pytest.raises(tk.MismatchError, match="meta device"):
        tk.load_into(model.to("meta"), "delta.pt")


@needs_cuda
def test_a_model_on_a_device():
    new = trained(model := Net())
    model.cuda()
    tk.delta(model, copy.deepcopy(new).cuda(), "delta.pt")
    addresses = [tensor.data_ptr() for tensor in model.state_dict().values()]
    tk.load_into(model, "delta.pt")
    assert addresses == [tensor.data_ptr() for tensor in model.state_dict().values()]
    with pytest.raises(tk.MismatchError, match="already applied"):
        tk.load_into(model, "delta.pt")
    assert_same(model.cpu().state_dict(), new.state_dict())


class Odd(nn.Module):
    """With views that overlap or have gaps, extra state, and a hook that saves a copy."""

    def __init__(self):
        super().__init__()
        self.count, flat = torch.zeros(3), torch.randn(60, 40)
        views = {"all": flat[:30], "row": flat[2], "left": flat[30:, :20], "right": flat[30:, 20:]}
        for name, view in {**views, "doubled": torch.randn(9), "turned": torch.randn(7, 5)}.items():
            self.register_buffer(name, view)
        self.rnn = nn.GRU(4, 4)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state.update(doubled=2 * self.doubled, turned=self.turned.T.contiguous().T)

    def _load_from_state_dict(self, state, *rest):
        state["doubled"] = state["doubled"] / 2
        super()._load_from_state_dict(state, *rest)

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("apart", [False, True])
def test_a_model_with_shared_memory_and_hooks(apart):
    new = trained(model := Odd())
    new.count = torch.tensor([0.0, 1, 0])
    state = new.state_dict()
    if apart:
        state = {name: v.clone() if torch.is_tensor(v) else v for name, v in state.items()}
    tk.delta(model, state, "delta.pt")
    tk.load_into(model, "delta.pt")
    assert_same(model.state_dict(), new.state_dict())


def follow_the_recipe(place, delete):
    recipe = follow("Send deltas to workers").names
    trainer, prompt, late, drifted, fresh = (nn.Linear(32, 32).bfloat16() for _ in range(5))
    optimizer = torch.optim.AdamW(trainer.parameters(), 1e-4)
    steps, previous = dict.fromkeys([prompt, late, drifted, fresh]), None
    for step in range(1, 8):
        trainer(torch.randn(4, 32).bfloat16()).square().sum().backward()
        optimizer.step()
        previous = recipe["publish"](trainer, place, step, previous, whole_every=5)
        if step == 3:
            drifted.bias.data[0] += 1
        if step == 7:
            delete("delta-5.pt")
        due = {1: [late, drifted], 4: [late, drifted], 6: [fresh], 7: [late, fresh]}.get(step, [])
        for worker in (prompt, *due):
            steps[worker] = recipe["catch_up"](worker, place, steps[worker])
            assert steps[worker] == step
            assert_same(worker.state_dict(), trainer.state_dict())
        if step == 6:
            delete("whole-1.pt")
    assert bits(drifted.weight) != bits(trainer.weight)  # so the steps did change something


def test_the_recipe_with_a_folder(tmp_path):
    follow_the_recipe(tmp_path, os.remove)
    assert tk.latest(tmp_path).endswith("whole-5.pt")


def test_the_recipe_with_a_bucket(s3, monkeypatch):
    import fsspec.config

    monkeypatch.setitem(fsspec.config.conf, "s3", s3.options)
    follow_the_recipe(s3.url().rstrip("/"), s3.delete)


@pytest.mark.stacks
def test_transformers_loads_what_is_applied():
    from tests.stacks.test_hugging_face import logits, tiny_gpt

    new = trained(old := tiny_gpt())
    new.resize_token_embeddings(70)
    old.save_pretrained("base")
    new.save_pretrained("new", max_shard_size="40KB")
    tk.delta("base", "new", "delta.pt")
    tk.apply("base", "delta.pt", "out")
    assert sorted(os.listdir("out")) == sorted(os.listdir("new"))
    loaded = type(old).from_pretrained("out")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(logits(loaded), logits(new))


@pytest.mark.slow
def test_memory_is_bounded():
    with tk.create("base.pt") as old, tk.create("new.pt") as new:
        old["w"] = weight = torch.randn(150 << 20)
        new["w"] = weight.mul_(1.001)
    code = """
        import re, tensorkeep as tk
        tk.delta("base.pt", "new.pt", "delta.pt")
        tk.apply("base.pt", "delta.pt", "out.pt")
        print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    assert int(run_python(code)) < 256 << 10
    assert not tk.diff("out.pt", "new.pt").differences
