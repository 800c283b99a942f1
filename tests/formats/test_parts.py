"""A part is never taken for the whole: neither an incomplete set, nor one piece."""

import argparse
import json
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep as tk
from tests.formats.piece_files import by_rows, rank_files, safetensors_files, written, zero_files
from tests.support import needs_new_torch, stock_dumps

STATE = {
    "model.embed_tokens.weight": torch.rand(16, 4),
    "model.layers.0.mlp.up_proj.weight": torch.rand(8, 4),
    "model.layers.1.mlp.up_proj.weight": torch.rand(8, 4),
    "model.norm.weight": torch.rand(4),
}
CONFIG = {"vocab_size": 16, "hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 2}


def megatron(tensor=1, pipeline=1):
    args = argparse.Namespace(
        tensor_model_parallel_size=tensor, pipeline_model_parallel_size=pipeline
    )
    stages = [f"_{stage:03}" for stage in range(pipeline)] if pipeline > 1 else [""]
    names = (f"mp_rank_{rank:02}{stage}" for rank in range(tensor) for stage in stages)
    data = stock_dumps({"args": args, "model": STATE})
    return {f"{name}/model_optim_rng.pt": data for name in names}


def plain(name, count):
    return {name.format(rank): stock_dumps(STATE) for rank in range(count)}


def deepspeed_tensor_parallel():
    files = zero_files(STATE, 2, mp_world_size=2)
    return files | {name.replace("rank_00", "rank_01"): data for name, data in files.items()}


def indexed(state=STATE):
    homes = {
        key: f"model-{at + 1:05}-of-{len(state):05}.safetensors" for at, key in enumerate(state)
    }
    files = {name: safetensors.torch.save({key: state[key]}) for key, name in homes.items()}
    return files | {"model.safetensors.index.json": json.dumps({"weight_map": homes}).encode()}


def config(**settings):
    return {"config.json": json.dumps(settings).encode()}


def assert_refused(folder, cause="missing"):
    with pytest.raises(tk.CorruptError, match=cause):
        tk.convert(folder, folder.parent / "whole.safetensors")
    assert not tk.verify(folder).ok


@pytest.mark.parametrize(
    "make",
    [
        partial(megatron, tensor=2),
        partial(megatron, pipeline=2),
        partial(megatron, tensor=2, pipeline=2),
        deepspeed_tensor_parallel,
        partial(plain, "model_world_size_2_rank_{}.pt", 2),
        partial(plain, "model-rank{}-of-3.pt", 3),
        lambda: rank_files(by_rows(STATE), name="rank_{}/model.pt"),
    ],
)
def test_a_set_that_is_not_put_together_verifies_only_with_each_file(make, tmp_path):
    files = make()
    assert tk.verify(written(tmp_path / "whole", files)).ok
    for number, absent in enumerate(files):
        rest = {name: data for name, data in files.items() if name != absent}
        report = tk.verify(written(tmp_path / str(number), rest))
        assert not report.ok, absent
        assert "missing" in str(report)


def test_a_gap_in_the_names_of_model_parallel_ranks_shows(tmp_path):
    folder = written(tmp_path / "set", plain("consolidated.{:02}.pth", 3))
    assert tk.verify(folder).ok
    (folder / "consolidated.01.pth").unlink()
    assert_refused(folder, "rank 1 of")


def test_files_that_only_some_ranks_saved_are_no_set(tmp_path):
    names = ("step_5_rank_3.pt", "rank_8/lora.pt", "rank_16/lora.pt")
    assert tk.verify(written(tmp_path, dict.fromkeys(names, stock_dumps(STATE)))).ok


@pytest.mark.parametrize("setting", ["vocab_size", "hidden_size", "intermediate_size"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_config_shows_that_the_last_rank_is_missing(setting, is_nested, tmp_path):
    settings, files = {setting: CONFIG[setting]}, safetensors_files(STATE, 4)
    settings = {"text_config": settings} if is_nested else settings
    folder = written(tmp_path / "set", files | config(**settings))
    assert not tk.inspect(folder).notes
    (folder / max(files)).unlink()
    assert_refused(folder, setting)


@pytest.mark.parametrize("make", [safetensors_files, indexed, lambda s: rank_files(by_rows(s))])
def test_the_config_shows_that_a_stage_is_missing(make, tmp_path):
    assert (
        tk.load(written(tmp_path / "whole", make(STATE) | config(**CONFIG))).keys() == STATE.keys()
    )
    stage = {name: value for name, value in STATE.items() if "layers.1" not in name}
    assert_refused(
        written(tmp_path / "stage", make(stage) | config(**CONFIG)), "layer 1 is missing"
    )


def test_the_names_of_shards_count_more_than_their_index(tmp_path):
    folder = written(tmp_path / "set", indexed())
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    last = index["weight_map"].pop("model.norm.weight")
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert tk.load(folder).keys() == STATE.keys()
    (folder / last).unlink()
    assert_refused(folder, last)


@needs_new_torch
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("trace", ["__1_0.distcp", "__2.metadata"])
def test_a_rank_whose_own_index_is_missing_is_named(trace, tmp_path):
    dcp.save(STATE, checkpoint_id=(folder := tmp_path / "set"), no_dist=True)
    index = (folder / ".metadata").rename(folder / "__0.metadata")
    assert tk.verify(folder).ok
    (folder / trace).write_bytes(index.read_bytes())
    assert_refused(folder, "rank 1 is missing")


def test_plain_weights_that_differ_between_ranks_are_not_taken_from_the_first(tmp_path):
    def make(shard, rank):
        return {"a.weight": shard(torch.ones(4), 0), "expert.weight": torch.full((2,), rank + 0.0)}

    with pytest.raises(tk.FormatError, match=r"different values for .*expert\.weight"):
        tk.load(written(tmp_path, rank_files(make)))


def test_zero_ties_weights_that_it_does_not_list(tmp_path):
    half = STATE["model.embed_tokens.weight"].half()
    module = {"model.embed_tokens.weight": half, "lm_head.weight": half.detach()}
    state = tk.load(written(tmp_path, zero_files(STATE, 2, module=module)))
    assert torch.equal(state["lm_head.weight"], STATE["model.embed_tokens.weight"])


PIECES = {
    "megatron": partial(megatron, tensor=2),
    "stages": partial(megatron, pipeline=2),
    "llama": partial(plain, "consolidated.{:02}.pth", 2),
    "deepspeed": deepspeed_tensor_parallel,
    "zero3": partial(zero_files, STATE, 3),
    "ranks": lambda: rank_files(by_rows(STATE)),
    "safetensors": partial(safetensors_files, STATE),
}


@pytest.mark.parametrize("kind", PIECES)
def test_a_piece_is_converted_only_to_a_piece(kind, tmp_path):
    files = PIECES[kind]()
    for piece in (written(tmp_path / "set", files) / name for name in files):
        for dst in ("model.pt", "out.safetensors", "folder/"):
            with pytest.raises(tk.UsageError, match=r"one piece.*\.piece\.pt"):
                tk.convert(piece, f"{tmp_path}/{dst}", force=True)
        with pytest.raises(tk.UsageError, match="one piece"):
            tk.average([piece, piece], tmp_path / "mean.pt")
        assert [each.name for each in tmp_path.iterdir()] == ["set"]
    tk.convert(piece, tmp_path / "out.piece.pt")
    with pytest.raises(tk.UsageError, match="one piece"):
        tk.convert(tmp_path / "out.piece.pt", tmp_path / "model.pt")


@pytest.mark.parametrize("kind", PIECES)
def test_a_shrunk_piece_is_still_known_as_one(kind, tmp_path):
    files = PIECES[kind]()
    for piece in (written(tmp_path / "set", files) / name for name in files):
        tk.shrink(piece, piece)
        small = tmp_path / f"small{piece.suffix}"
        shows_in_content = kind != "llama" and not piece.name.startswith("shard-00001")
        if shows_in_content:
            tk.shrink(piece, small, force=True)
            assert "one piece" in str(tk.verify(small))
        else:
            with pytest.raises(tk.UsageError, match="one piece"):
                tk.shrink(piece, small, force=True)


def test_an_edit_cannot_hide_that_it_is_a_piece(tmp_path):
    piece = written(tmp_path, megatron(tensor=2)) / "mp_rank_00/model_optim_rng.pt"
    torch.save({"step": 1}, whole := tmp_path / "whole.pt")
    with pytest.raises(tk.UsageError, match="one piece"):
        tk.edit(piece, tmp_path / "out.pt", drop="args")
    with pytest.raises(tk.UsageError, match="one piece"):
        tk.edit(whole, tmp_path / "out.pt", add={"model": (piece, "model")})


def test_a_numbered_shard_does_not_get_the_name_of_a_model(tmp_path):
    shard = written(tmp_path / "set", indexed()) / "model-00001-of-00004.safetensors"
    for dst in ("folder/", "model.safetensors", "pytorch_model.bin"):
        with pytest.raises(tk.UsageError, match="one piece"):
            tk.convert(shard, f"{tmp_path}/{dst}")
    assert tk.convert(shard, tmp_path / "pytorch_model-00001-of-00004.bin").tensors == 1


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (megatron, "model"),
        (partial(plain, "consolidated.{:02}.pth", 1), None),
        (partial(zero_files, STATE, 2), "module"),
        (lambda: rank_files(by_rows(STATE), (1,)), None),
    ],
)
def test_a_file_that_holds_the_whole_model_is_no_piece(make, key, tmp_path):
    files = make()
    tk.convert(written(tmp_path, files) / next(iter(files)), tmp_path / "out.safetensors", key=key)
    state = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert {name: each.shape for name, each in state.items()} == {
        name: each.shape for name, each in STATE.items()
    }
