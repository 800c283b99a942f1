"""Checkpoints in pieces: finding a set, its faults, and what the commands make of it."""

import shlex
import shutil
import tracemalloc

import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.sharded.dtensors import Cut, in_order_made, indices_held
from tests.formats.piece_files import by_rows, rank_files, safetensors_files, written, zero_files
from tests.sharding import Marker
from tests.support import assert_same, stock_dumps


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(40, 101), nn.Linear(101, 2))


STATE = dict(network().state_dict())
KINDS = {
    "zero2": lambda state: zero_files(state, 2, 3),
    "zero3": lambda state: zero_files(state, 3, 3),
    "ranks": lambda state: rank_files(by_rows(state), (3,)),
    "safetensors": lambda state: safetensors_files(state, 3),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def file_of_rank_1(folder):
    marks = ("rank_1_mp_rank_00_optim", "rank1", "shard-00002")
    return next(file for file in folder.iterdir() if any(mark in file.name for mark in marks))


def assert_state(got, want=STATE):
    assert_same({name: got[name] for name in sorted(got)}, dict(sorted(want.items())))


@every_kind
def test_a_set_is_one_checkpoint_in_a_folder_and_in_an_archive(kind, tmp_path):
    folder = written(tmp_path / "run" / "step-1", KINDS[kind](STATE))
    archive = shutil.make_archive(tmp_path / "run", "zip", folder.parent)
    for place in (folder, archive, f"{archive}/step-1"):
        model = network(seed=1)
        tk.load_into(model, place)
        assert_state(model.state_dict())
    report = tk.explain(folder.parent)
    assert [each.file for each in report.files] == [str(folder)]
    assert report.file_bytes == sum(file.stat().st_size for file in folder.iterdir())
    assert not report.not_looked_at


@every_kind
def test_a_missing_rank_is_named(kind, tmp_path):
    file_of_rank_1(written(tmp_path, KINDS[kind](STATE))).unlink()
    with pytest.raises(tk.CorruptError, match="rank 1 is missing"):
        tk.open(tmp_path)
    report = tk.verify(tmp_path)
    assert report.status == "damaged"
    assert "rank 1 is missing" in str(report)


@every_kind
def test_a_rank_of_another_model_is_named(kind, tmp_path):
    file = file_of_rank_1(written(tmp_path, KINDS[kind](STATE)))
    file.write_bytes(KINDS[kind](STATE | {"0.weight": torch.ones(80, 40)})[file.name])
    with pytest.raises(tk.CorruptError, match=file.name):
        tk.open(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_zero_rank_of_another_step_is_named(stage, tmp_path):
    file = file_of_rank_1(written(tmp_path, zero_files(STATE, stage, 3)))
    file.write_bytes(zero_files(STATE, stage, 3, step=2)[file.name])
    with pytest.raises(tk.CorruptError, match=f"{file.name}' does not belong.*the step is 2"):
        tk.open(tmp_path)


def test_a_rank_of_another_step_is_named(tmp_path):
    files = rank_files(lambda shard, rank: {"w": shard(torch.ones(4), 0), "step": 5 + rank})
    with pytest.raises(tk.CorruptError, match=r"rank1\.pt.*'step' is 6, not 5"):
        tk.open(written(tmp_path, files))


@pytest.mark.parametrize("kind", ["zero3", "ranks"])
def test_a_copy_of_another_ranks_file_is_named(kind, tmp_path):
    file = file_of_rank_1(written(tmp_path, KINDS[kind](STATE)))
    shutil.copy(file.with_name(file.name.replace("1", "0")), file)
    with pytest.raises(tk.CorruptError, match=f"{file.name}' does not belong"):
        tk.open(tmp_path)


@pytest.mark.parametrize("kind", ["zero2", "zero3", "ranks"])
def test_a_flipped_bit_names_the_tensor_and_the_file(kind, tmp_path):
    file = file_of_rank_1(written(tmp_path, KINDS[kind](STATE)))
    data = bytearray(file.read_bytes())
    data[data.index(STATE["0.weight"][50].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(tk.CorruptError, match=file.name):
        tk.load(tmp_path)
    assert "0.weight" in [problem.path for problem in tk.verify(tmp_path).problems]


def test_verify_reads_the_optimizer_state_too(tmp_path):
    file = file_of_rank_1(written(tmp_path, zero_files(STATE, 2, 3)))
    data = bytearray(file.read_bytes())
    data[data.index((STATE["0.weight"][50] / 3).numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert_state(tk.load(tmp_path))
    (problem,) = tk.verify(tmp_path).problems
    assert problem.path.startswith("optimizer#rank1")


@every_kind
def test_every_piece_says_that_it_is_one(kind, tmp_path):
    for file in written(tmp_path / "set", KINDS[kind](STATE)).iterdir():
        converted = tk.convert(file, tmp_path / "out.piece.safetensors", force=True)
        for report in (converted, tk.inspect(file), tk.explain(file), tk.verify(file)):
            assert any("one piece" in note for note in report.notes), (file, type(report))
        with pytest.warns(tk.TensorkeepWarning, match="one piece"):
            tk.open(file).close()


@every_kind
def test_load_into_points_from_a_piece_to_its_folder(kind, tmp_path):
    file = file_of_rank_1(written(tmp_path, KINDS[kind](STATE)))
    with pytest.raises(tk.TensorkeepError, match="name the folder"):
        tk.load_into(network(), file)


@pytest.mark.parametrize("stage", [2, 3])
def test_explain_counts_the_optimizer_state_and_its_fix_keeps_the_weights(stage, tmp_path):
    average = {"0.bias": torch.rand(101)}
    folder = written(tmp_path / "step", zero_files(STATE, stage, ema=average))
    size = sum(value.nbytes for value in STATE.values())
    report = tk.explain(folder)
    assert report.categories["optimizer"] == pytest.approx(2 * size, abs=64)
    assert report.categories["weights"] == size * (1.5 if stage == 2 else 1)
    (fix,) = {finding.fix for finding in report.findings if finding.kind == "optimizer"}
    assert main(shlex.split(fix)[1:]) == 0
    small = torch.load(tmp_path / "step.small.pt")
    assert_state(small.pop("ema"), average)
    assert_state({name: value for name, value in small.items() if "#rank" not in name})


def test_optimizer_state_is_lost_only_on_request(tmp_path):
    folder = written(tmp_path / "step", zero_files(STATE, 3))
    with pytest.raises(tk.UsageError, match="--drop-optimizer"):
        tk.shrink(folder, tmp_path / "small.pt")
    report = tk.shrink(folder, tmp_path / "small.pt", drop_optimizer=True)
    assert not report.lossless
    assert [each.reason for each in report.dropped] == ["optimizer"] * 2
    assert "no optimizer state" not in str(report)
    assert "optimizer state" in str(tk.convert(folder, tmp_path / "model.safetensors"))


@pytest.mark.parametrize("stage", [2, 3])
def test_dropping_the_optimizer_of_a_piece_keeps_its_weights(stage, tmp_path):
    file = file_of_rank_1(written(tmp_path, zero_files(STATE, stage, 3)))
    assert tk.shrink(file, tmp_path / "small.pt", drop_optimizer=True).kept
    assert STATE["0.weight"][50].numpy().tobytes() in (tmp_path / "small.pt").read_bytes()


def test_stage_3_gives_frozen_parameters_and_buffers_and_leaves_out_stubs(tmp_path):
    frozen, mean = torch.arange(1.0, 16).view(3, 5), torch.rand(4).bfloat16()
    shares = torch.cat([frozen.flatten(), torch.zeros(1)]).chunk(2)
    written(tmp_path, zero_files(STATE, 3))
    for rank, share in enumerate(shares):
        file = tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"
        model = torch.load(file)
        model["module"] |= {"frozen": torch.empty(0), "unsaved": torch.empty(0), "mean": mean}
        model["buffer_names"] = ["mean"]
        model["frozen_param_shapes"] = {"frozen": frozen.shape}
        model["frozen_param_fragments"] = {"frozen": share.clone()}
        torch.save(model, file)
    assert_state(tk.load(tmp_path), STATE | {"frozen": frozen, "mean": mean.float()})
    assert "No rank saved the values of 'unsaved'" in str(tk.inspect(tmp_path))


@pytest.mark.parametrize("stage", [2, 3])
def test_the_partitions_of_another_model_are_refused(stage, tmp_path):
    shapes = [{name: value.shape for name, value in STATE.items()} | {"0.bias": (50,)}]
    with pytest.raises(tk.CorruptError, match=r"its parameters need [\d,]+ values where"):
        tk.load(written(tmp_path, zero_files(STATE, stage, param_shapes=shapes)))


def test_replicas_of_a_dtensor_may_differ_unless_they_are_weights(tmp_path):
    def differing(name):
        files = rank_files(lambda shard, rank: {name: shard(torch.ones(4) + rank, None)})
        return written(tmp_path / name, files)

    assert_state(tk.load(folder := differing("mean")), {"mean": torch.ones(4)})
    assert "The ranks differ in 'mean'" in str(tk.inspect(folder))
    with pytest.raises(tk.FormatError, match="different values for the parameter 'weight'"):
        tk.load(differing("weight"))


def test_a_rank_that_lacks_a_tensor_is_named(tmp_path):
    def make(shard, rank):
        return {name: shard(torch.ones(4), 0) for name in ("a", "b")[: 2 - rank]}

    with pytest.raises(tk.CorruptError, match=r"'rank1\.pt' does not belong .* it lacks 'b'"):
        tk.load(written(tmp_path, rank_files(make)))


def test_a_run_stands_for_its_latest_step_unless_it_has_a_whole_model(tmp_path):
    later = dict(network(seed=2).state_dict())
    written(tmp_path / "global_step1", zero_files(STATE, 3))
    written(tmp_path / "global_step2", zero_files(later, 3))
    (tmp_path / "latest").write_text("global_step1\n")
    assert_state(tk.load(tmp_path))
    assert len(tk.verify(tmp_path).files) == 2
    (tmp_path / "latest").write_text("global_step3")
    with pytest.raises(tk.CorruptError, match="global_step3"):
        tk.load(tmp_path)
    safetensors.torch.save_file(later, tmp_path / "model.safetensors")
    assert_state(tk.load(tmp_path), later)
    assert len(tk.verify(tmp_path).files) == 3


@pytest.mark.parametrize(
    ("kind", "extra", "fields"),
    [
        ("tensor", None, {"mp_world_size": 2}),
        ("pipeline", "layer_01-model_00-model_states.pt", {}),
        ("expert", "layer_0_expert_1_mp_rank_00_model_states.pt", {}),
        ("expert", None, {"ds_autoep_layers": [{}]}),
    ],
)
def test_other_parallelism_is_refused_by_name(kind, extra, fields, tmp_path):
    files = zero_files(STATE, 2, **fields) | ({extra: stock_dumps(STATE)} if extra else {})
    if kind == "tensor":
        files |= {name.replace("rank_00", "rank_01"): data for name, data in files.items()}
    with pytest.raises(tk.FormatError, match=f"{kind} parallelism"):
        tk.load(written(tmp_path, files))
    assert [each.ok for each in tk.verify(tmp_path).files] == [True] * len(files)


def test_partial_sums_are_refused_by_name(tmp_path):
    from torch.distributed.tensor import Partial

    written(tmp_path, rank_files(lambda shard, _: {"w": shard(torch.ones(4), Partial())}))
    with pytest.raises(tk.FormatError, match="Partial"):
        tk.load(tmp_path)
    (tmp_path / "rank1.pt").unlink()
    assert "rank 1 is missing" in str(tk.verify(tmp_path))


def test_a_pattern_names_one_of_several_sets(tmp_path):
    moments = {"exp_avg": torch.rand(5)}
    written(tmp_path, rank_files(by_rows(STATE), name="model_world_size_2_rank_{}.pt"))
    written(tmp_path, rank_files(by_rows(moments), name="optim_world_size_2_rank_{}.pt"))
    assert_state(tk.load(tmp_path))
    pattern = str(tmp_path / "optim_world_size_2_rank_*.pt")
    assert [each.file for each in tk.verify(tmp_path).files] == [str(tmp_path), pattern]
    assert_state(tk.load(pattern), moments)
    written(tmp_path, rank_files(by_rows(moments), name="ema_model.{}.pt"))
    with pytest.raises(tk.FormatError, match="several checkpoints"):
        tk.load(tmp_path)
    assert_state(tk.load(tmp_path / "ema_model.*.pt"), moments)


def test_names_alone_make_no_set(tmp_path):
    own = rank_files(by_rows(STATE))["rank0.pt"]
    plain = {f"rng_rank{rank}.pt": stock_dumps(torch.ones(rank)) for rank in range(2)}
    written(tmp_path, plain | {"saved0.pt": own, "saved1.pt": own})
    assert len(tk.verify(tmp_path).files) == 4


def test_what_differs_between_ranks_is_told_and_survives_shrinking(tmp_path):
    def make(shard, rank):
        return {"w": shard(torch.ones(4), None), "mean": torch.tensor(rank), "same": torch.ones(2)}

    folder = written(tmp_path / "set", rank_files(make))
    assert tk.load(folder)["mean"] == 0
    assert "The ranks differ in 'mean', so" in str(tk.shrink(folder, tmp_path / "small.pt"))
    assert list(torch.load(tmp_path / "small.pt")) == ["w", "mean", "same", "mean#rank1"]


def test_recover_does_without_a_missing_replica(tmp_path):
    files = rank_files(lambda shard, _: {"w": shard(STATE["0.bias"], None, 0)}, (2, 2))
    del files["rank1.pt"]
    tk.recover(written(tmp_path / "set", files), tmp_path / "whole.pt")
    assert torch.equal(torch.load(tmp_path / "whole.pt")["w"], STATE["0.bias"])


def test_without_a_config_even_shards_cannot_show_that_the_last_is_missing(tmp_path):
    files = safetensors_files(STATE | {"1.weight": torch.ones(3, 1), "1.bias": torch.ones(3)}, 3)
    assert not tk.verify(written(tmp_path, files)).notes
    (tmp_path / max(files)).unlink()
    assert "more ranks than 2" in str(tk.verify(tmp_path))


def test_an_uneven_strided_cut_is_made_after_the_cut_that_follows_it():
    for fsdp in range(2):
        for tensor_parallel in range(4):
            cuts = in_order_made([Cut(0, 2, fsdp, 4), Cut(0, 4, tensor_parallel)])
            (runs,) = indices_held((11,), cuts)
            want = torch.arange(11).chunk(4)[tensor_parallel].chunk(2)[fsdp]
            assert [index for run in runs for index in run] == want.tolist()


def test_a_mesh_as_older_versions_of_torch_saved_it(tmp_path):
    def make(shard, rank):
        tensor = shard(STATE["0.weight"], 0, 1)
        older = {"mesh": torch.arange(4).view(2, 2), "_coordinate_on_dim": list(divmod(rank, 2))}
        mesh = object.__new__(type(tensor.device_mesh))
        vars(mesh).update(older)
        vars(tensor._spec)["mesh"] = mesh
        return {"w": tensor}

    written(tmp_path, rank_files(make, (2, 2), "{}.pt"))
    assert torch.equal(tk.load(tmp_path)["w"], STATE["0.weight"])


def test_dropping_the_optimizer_of_a_rank_keeps_its_master_weights(tmp_path):
    def make(shard, _):
        state = {"exp_avg": shard(torch.ones(101), 0), "master_param": shard(STATE["0.bias"], 0)}
        return {"state": {0: state}, "param_groups": [{"params": [0]}]}

    folder = written(tmp_path / "set", rank_files(make))
    for source in (folder, folder / "rank0.pt"):
        tk.shrink(source, tmp_path / "small.pt", drop_optimizer=True, force=True)
        assert STATE["0.bias"][:51].numpy().tobytes() in (tmp_path / "small.pt").read_bytes()


def test_no_code_of_a_piece_runs(tmp_path):
    folder = written(tmp_path / "set", zero_files(STATE, 3, hook=Marker(tmp_path / "ran")))
    assert_state(tk.load(folder, weights_only=False))
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@every_kind
def test_converting_streams(kind, tmp_path):
    big = {"w": torch.arange(12 << 20, dtype=torch.float32).view(-1, 1024)}
    folder = written(tmp_path / "set", KINDS[kind](big))
    tracemalloc.start()
    with tk.open(folder) as checkpoint:
        tk.save(dict(checkpoint.tensors), tmp_path / "whole.pt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big["w"].nbytes * 2 // 3
    assert torch.equal(torch.load(tmp_path / "whole.pt")["w"], big["w"])
