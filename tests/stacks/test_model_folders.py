"""Each library loads what each command wrote from its folder, on a disk or in an archive."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import tensorkeep as tk

pytestmark = [
    pytest.mark.stacks,
    pytest.mark.filterwarnings("ignore:The '.*_dataloader' does not have many workers"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.* is deprecated"),
]
KINDS = ["transformers", "sharded", "variant", "peft", "unet", "pipeline", "pipeline-bin"]
KINDS += ["pipeline-variant", "sentence-transformers", "lightning"]


@pytest.fixture(scope="module")
def libraries():
    return pytest.importorskip("tests.stacks.libraries")


def state_of(loaded):
    state = loaded if isinstance(loaded, dict) else loaded.state_dict()
    return {name: value.double() for name, value in state.items()}


def assert_equal(got, want):
    torch.testing.assert_close(state_of(got), want, rtol=0, atol=0)


@pytest.fixture(scope="module", params=KINDS)
def saved(request, libraries, tmp_path_factory):
    """Two models, their states as the library loads them, and an archive of both."""
    (save, load, file), root = libraries.KINDS[request.param], tmp_path_factory.mktemp("models")
    for seed, name in enumerate("ab"):
        torch.manual_seed(seed)
        save(root / "disk" / name)
    tk.archive(root / "disk", root / "disk.tka")
    return root, load, file, [state_of(load(root / "disk" / name / file)) for name in "ab"]


@pytest.mark.parametrize("where", ["disk", "disk.tka"])
@pytest.mark.parametrize("command", ["convert", "shrink", "edit", "average"])
def test_the_library_loads_it(saved, where, command, tmp_path):
    root, load, file, (a, b) = saved
    first, second, out = root / where / "a" / file, root / where / "b" / file, tmp_path / "out"
    out = tmp_path / file if file else out
    if command == "average":
        tk.average([first, second], out)
        assert_equal(load(out), {name: ((a[name] + b[name]) / 2).float().double() for name in a})
    elif command == "edit":
        tk.edit(first, out, drop="*", add={"": second})
        assert_equal(load(out), b)
    else:
        getattr(tk, command)(first, out, dtype="bfloat16")
        assert_equal(load(out), {name: value.bfloat16().double() for name, value in a.items()})


@pytest.mark.parametrize("options", [{"to": "pt"}, {"max_shard_size": 1000}])
def test_new_weights_replace_old_ones_in_any_form(saved, options, tmp_path):
    root, load, file, (a, b) = saved
    if file:
        pytest.skip("Lightning loads a file")
    out = shutil.copytree(root / "disk/a", tmp_path / "out")
    tk.convert(root / "disk/b", out, force=True, **options)
    assert_equal(load(out), b)
    tk.convert(root / "disk/a", out, force=True)
    assert_equal(load(out), a)


@pytest.mark.parametrize("shard_size", ["1GB", 1000])
def test_a_model_that_is_cast_in_place_loads_in_its_new_dtype(libraries, shard_size, tmp_path):
    libraries.save_transformers(tmp_path, max_shard_size=shard_size)
    if shard_size == "1GB":
        tk.shrink_in_place(tmp_path, dtype="float16", force=True)
    else:
        tk.shrink(tmp_path, tmp_path, dtype="float16", force=True)
    assert libraries.load_transformers(tmp_path).dtype == torch.float16


@pytest.mark.parametrize("options", [{}, {"to": "pt"}, {"max_shard_size": 1000}])
def test_weights_that_the_config_names(libraries, options, tmp_path):
    libraries.save_transformers(folder := tmp_path / "in")
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    libraries.save_transformers(folder)
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "ema.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    tk.convert(folder, f"{tmp_path}/out/", **options)
    assert_equal(
        libraries.load_transformers(tmp_path / "out"), state_of(libraries.load_transformers(folder))
    )


def test_the_best_step_of_a_lightning_run(libraries, tmp_path):
    best = libraries.fit(tmp_path / "run", 3, accelerator="cpu").checkpoint_callback.best_model_path
    want = state_of(libraries.Lit.load_from_checkpoint(best))
    assert "epoch=1" in best
    tk.convert(tmp_path / "run", tmp_path / "best.ckpt", step="best")
    assert_equal(libraries.Lit.load_from_checkpoint(tmp_path / "best.ckpt"), want)
    assert "optimizer_states" not in torch.load(tmp_path / "best.ckpt")
    tk.convert(tmp_path / "run", f"{tmp_path}/out/", step="best")
    model = libraries.Lit(**json.loads((tmp_path / "out/hparams.json").read_text()))
    model.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    assert_equal(model, want)


def test_a_lightning_run_in_deepspeeds_folders(libraries, tmp_path):
    """DeepSpeedStrategy needs a GPU, so real checkpoints are laid out here as it would."""
    best = libraries.fit(tmp_path / "run", 3, accelerator="cpu").checkpoint_callback.best_model_path
    want = state_of(libraries.Lit.load_from_checkpoint(best))
    for path in (tmp_path / "run").iterdir():
        record = torch.load(path)
        state, _ = record.pop("state_dict"), record.pop("optimizer_states")
        record["module"] = {name: value.bfloat16() for name, value in state.items()}
        record["param_shapes"] = [{name: value.shape for name, value in state.items()}]
        flat = torch.cat([value.flatten() for value in state.values()])
        shard = {"partition_count": [1], "single_partition_of_fp32_groups": [flat]}
        path.unlink()
        (tag := path / "checkpoint").mkdir(parents=True)
        (path / "latest").write_text(tag.name)
        torch.save(record, tag / "mp_rank_00_model_states.pt")
        torch.save(
            {"optimizer_state_dict": shard}, tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
        )
    tk.convert(best, tmp_path / "a.ckpt")
    tk.convert(tmp_path / "run", tmp_path / "b.ckpt", step="best")
    tk.shrink(best, tmp_path / "c.ckpt", drop_optimizer=True)
    tk.average([best, best], tmp_path / "d.ckpt")
    for name in "abcd":
        assert_equal(libraries.Lit.load_from_checkpoint(tmp_path / f"{name}.ckpt"), want)


def test_the_steps_of_a_trainer(libraries, tmp_path):
    import transformers

    data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 2
    every_step = {"save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "max_steps": 2}
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    arguments = transformers.TrainingArguments(
        run := tmp_path / "run", use_cpu=True, disable_tqdm=True, **every_step, **worst
    )
    model, tokenizer = libraries.llama(), libraries.tokenizer()
    transformers.Trainer(model, arguments, None, data, data, tokenizer).train()
    tk.archive(run, tmp_path / "run.tka")
    want = state_of(libraries.load_transformers(run / "checkpoint-1"))
    for source in (run, tmp_path / "run.tka"):
        report = tk.convert(source, out := tmp_path / f"from-{source.name}-best", step="best")
        assert_equal(libraries.load_transformers(out), want)
        assert "optimizer.pt" in report.left_behind
    tk.load_into(other := libraries.llama(), run)
    assert_equal(other, state_of(model))
