"""What the commands make of a model's folder. tests/stacks has the real libraries load it."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorkeep as tk
from tensorkeep.cli.main import main
from tensorkeep.tools.write.destination import Draft
from tests.support import assert_same, needs_posix

MODEL, UNET = "model.safetensors", "diffusion_pytorch_model.safetensors"
ONES, ZEROS = {"w": torch.ones(64)}, {"w": torch.zeros(64)}
CONFIG = {"model_type": "bert", "dtype": "float32"}
BERT = {MODEL: ONES, "config.json": CONFIG, "tokenizer.json": {}}
PIPELINE = {
    "model_index.json": {"unet": ["diffusers", "U"], "scheduler": ["diffusers", "S"]},
    "scheduler/scheduler_config.json": {},
    "text_encoder/config.json": CONFIG,
    f"text_encoder/{MODEL}": ONES,
    "unet/config.json": {"_diffusers_version": "0.43.0"},
    f"unet/{UNET}": ONES,
}
COMMANDS = {
    "convert": tk.convert,
    "shrink": tk.shrink,
    "edit": lambda src, dst, **more: tk.edit(src, dst, rename={"": ""}, **more),
    "average": lambda src, dst, **more: tk.average([src, src], dst, **more),
}
every_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(folder, files):
    for name, content in files.items():
        os.makedirs(os.path.dirname(path := f"{folder}/{name}"), exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, path, {"format": "pt"})
        elif name.endswith((".pt", ".bin")):
            torch.save(content, path)
        else:
            with open(path, "w") as file:
                file.write(content if isinstance(content, str) else json.dumps(content))
    return folder


def contents(folder):
    found = {}
    for top, _, names in os.walk(folder):
        for path in (os.path.join(top, name) for name in names):
            with open(path, "rb") as file:
                found[os.path.relpath(path, folder).replace(os.sep, "/")] = file.read()
    return found


def config_of(folder):
    return json.loads(contents(folder)["config.json"])


@every_command
def test_what_is_no_part_of_the_model_stays_behind_and_is_listed(command):
    others = {"optimizer.pt": {"state": {}}, "service-account.json": {}, "train.py": "", "a/b": ""}
    others |= {"ds_config.json": {}, "model.fp16.safetensors": ZEROS, "pytorch_model.bin": ZEROS}
    report = command(make("in", BERT | others), "out")
    assert contents("out").keys() == BERT.keys()
    assert report.left_behind == sorted(name.replace("a/b", "a/") for name in others)
    assert "'optimizer.pt'" in str(report)


@every_command
@pytest.mark.parametrize("source", ["in", "in.tka", "in.zip", "memory://models/in/"])
def test_a_pipeline_keeps_its_layout(command, source):
    others = {"all-in-one.safetensors": ZEROS, f"checkpoint-5/{MODEL}": ZEROS, "unet/log.txt": ""}
    make("in", PIPELINE | others | {"logs/config.json": {}})
    tk.archive("in", "in.tka")
    shutil.make_archive("in", "zip", ".", "in")
    if "://" in source:
        tk.convert("in", source, force=True)
    command(source, "out")
    assert contents("out").keys() == PIPELINE.keys()
    assert_same(load_file(f"out/unet/{UNET}"), ONES)


@every_command
def test_a_dry_run_tells_the_same_and_writes_nothing(command):
    planned = command(make("in", PIPELINE | {"notes.txt": ""}), "out", dry_run=True)
    assert not os.path.exists("out")
    assert planned.to_dict() == command("in", "out").to_dict() | {"dry_run": True}


@pytest.mark.parametrize("command", ["convert", "recover", "average -o"])
def test_the_flag_for_a_dry_run(command, capsys):
    name, *flags = command.split()
    assert main([name, f"{make('in', BERT)}/{MODEL}", *flags, "out.pt", "--dry-run"]) == 0
    assert "nothing was written" in capsys.readouterr().out
    assert os.listdir() == ["in"]


def test_a_pattern_names_a_part_and_each_config_follows_its_own_weights():
    tk.convert(make("in", PIPELINE), "a", dtype="unet=float16")
    tk.convert("in", "b", dtype="float16")
    assert load_file(f"a/unet/{UNET}")["w"].dtype == torch.float16
    assert [config_of(f"{out}/text_encoder")["dtype"] for out in "ab"] == ["float32", "float16"]
    assert contents("b")["unet/config.json"] == contents("in")["unet/config.json"]


@pytest.mark.parametrize("options", [{"drop": "unet"}, {"key": "unet"}, {"rename": {"unet": "x"}}])
def test_a_pipeline_without_one_of_its_parts_is_refused(options):
    with pytest.raises(tk.UsageError, match="name its subfolder"):
        tk.convert(make("in", PIPELINE), "out", **options)
    assert not os.path.exists("out")


@pytest.mark.parametrize("old", [{}, PIPELINE | {f"text_encoder/{MODEL}": ZEROS}])
def test_no_file_changes_unless_all_were_written(old, monkeypatch):
    checks, before = iter([None]), contents(make("out", old))
    monkeypatch.setattr(Draft, "check", lambda *_: next(checks, 0) == 0 and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tk.convert(make("in", PIPELINE), "out", dtype="float16", force=True)
    assert contents("out") == before
    assert os.path.exists("out") == bool(old)


def test_the_code_that_a_config_names_comes_along():
    files = {"config.json": {"auto_map": {"AutoModel": "modeling_x.XModel"}}, "train.py": ""}
    files |= {"modeling_x.py": "from .layers import Block", "layers.py": "", MODEL: ONES}
    assert tk.convert(make("in", files), "out").left_behind == ["train.py"]


def test_verls_config_moves_up():
    files = {MODEL: ONES, "huggingface/config.json": CONFIG}
    tk.convert(make("actor", files), "out", dtype="bfloat16")
    assert (contents("out").keys(), config_of("out")["dtype"]) == (
        {MODEL, "config.json"},
        "bfloat16",
    )


@needs_posix
def test_a_private_file_stays_private():
    os.chmod(f"{make('in', BERT)}/tokenizer.json", 0o600)
    tk.convert("in", "out")
    assert os.stat("out/tokenizer.json").st_mode & 0o077 == 0


def adapter(files):
    factors = {"l.lora_A.weight": torch.ones(1, 2), "l.lora_B.weight": torch.ones(2, 1)}
    config = {"peft_type": "LORA", "r": 1}
    return make(
        "lora", {"adapter_model.safetensors": factors, "adapter_config.json": config} | files
    )


@needs_posix
def test_what_comes_from_a_private_delta_or_adapter_is_private():
    files = {"config.json": CONFIG, "vocab.txt": "a\n" * 5000}
    make("base", files | {"pytorch_model.bin": {"l.weight": torch.ones(2, 2)}})
    make("new", files | {"pytorch_model.bin": {"l.weight": torch.zeros(2, 2)}})
    adapter({"tokenizer.json": {}})
    for path in ("base/vocab.txt", "new/config.json", "lora/tokenizer.json"):
        os.chmod(path, 0o600)
    tk.delta("base", "new", "delta.pt")
    tk.apply("base", "delta.pt", "out")
    tk.apply("base", "lora", "merged")
    written = ["delta.pt", "merged/tokenizer.json", *(f"out/{name}" for name in contents("new"))]
    assert [path for path in written if os.stat(path).st_mode & 0o077] == []


@pytest.mark.parametrize("out", ["out", "base"])
@pytest.mark.parametrize("config", [{"eos_token": "new"}, {"chat_template": "new"}])
def test_the_old_tokenizer_does_not_override_the_adapters(out, config):
    old = {"special_tokens_map.json": {"eos_token": "old"}, "chat_template.jinja": "old"}
    make("base", BERT | old | {MODEL: {"l.weight": torch.ones(2, 2)}, "tokenizer_config.json": {}})
    tk.apply("base", adapter({"tokenizer_config.json": config}), out, force=True)
    assert old.keys() & contents(out) == (
        {"chat_template.jinja"} if "eos_token" in config else set()
    )


def test_an_old_file_that_would_override_the_new_tokenizer_goes_with_force():
    make("out", {"special_tokens_map.json": {"eos_token": "old"}})
    with pytest.raises(tk.UsageError, match="in place of the new"):
        tk.convert(make("in", BERT | {"tokenizer_config.json": {}}), "out")
    tk.convert("in", "out", force=True)
    assert contents("out").keys() == contents("in").keys()


@pytest.mark.parametrize("name", [MODEL, "pytorch_model.bin"])
def test_a_delta_of_live_weights_gives_a_folder_that_its_library_loads(name):
    old, new = torch.rand(4, 2), torch.rand(6, 2)
    before = contents(make("base", {name: {"wte.weight": old}, "config.json": {"vocab_size": 4}}))
    tk.delta({"module.wte.weight": old}, {"module.wte.weight": new}, "delta.pt")
    with pytest.raises(tk.UsageError, match="--force"):
        tk.apply("base", "delta.pt", "base")
    assert contents("base") == before
    tk.apply("base", "delta.pt", "base", force=True)
    assert (contents("base").keys(), config_of("base")) == (before.keys(), {"vocab_size": 6})
    assert_same(dict(tk.load("base")), {"wte.weight": new})


def test_a_delta_of_training_checkpoints_does_not_pass_for_a_models_folder():
    tk.delta({"model": ONES, "step": 1}, {"model": ZEROS, "step": 2}, "delta.pt")
    with pytest.raises(tk.UsageError, match="nested checkpoint"):
        tk.apply(make("base", BERT), "delta.pt", "out")
    assert not os.path.exists("out")


def test_old_weights_that_loaders_prefer_go_with_force():
    make("out", BERT | {MODEL: ZEROS})
    with pytest.raises(tk.UsageError, match="in place of the new"):
        tk.convert(make("in", BERT), "out", to="pt")
    tk.convert("in", "out", to="pt", force=True)
    assert_same(tk.load("out"), ONES)


@pytest.mark.parametrize(
    "old",
    [
        {"adapter_model.safetensors": ZEROS},
        {UNET: ZEROS},
        {"ema.safetensors": ZEROS, "config.json": {"transformers_weights": "ema.safetensors"}},
    ],
)
def test_bare_weights_take_the_name_of_those_they_replace(old):
    torch.save(ONES, "new.pt")
    with pytest.raises(tk.UsageError, match="already holds"):
        tk.convert("new.pt", make("out", old))
    tk.convert("new.pt", "out", force=True)
    assert contents("out").keys() == old.keys()
    assert_same(tk.load("out"), ONES)


@pytest.mark.parametrize("old", [PIPELINE, {"adapter_model.bin": ZEROS, "adapter_config.json": {}}])
def test_another_kind_of_model_is_not_mixed_in(old):
    with pytest.raises(tk.UsageError, match="another kind of model"):
        tk.convert(make("in", BERT), make("out", old), force=True)


@pytest.mark.parametrize(("file", "dtype"), [(MODEL, "float16"), ("pytorch_model.bin", "float32")])
def test_in_place_the_config_follows_the_weights_that_are_loaded(file, dtype):
    path = f"{make('in', BERT | {'pytorch_model.bin': ONES})}/{file}"
    tk.shrink(path, path, dtype="float16", force=True)
    assert config_of("in")["dtype"] == dtype


def test_shards_stay_as_they_were():
    tk.convert(make("one", {MODEL: {"a": ONES["w"], "b": ZEROS["w"]}}), "in", max_shard_size=256)
    tk.shrink("in", "out", dtype="float16")
    tk.edit("in", "renamed", rename={"a": "c"})
    assert contents("out").keys() == contents("renamed").keys() == contents("in").keys()


@pytest.mark.parametrize("out", ["out", "in"])
def test_a_step_is_not_said_to_lack_an_optimizer(out):
    step = make("in", BERT | {"optimizer.pt": {}})
    text = str(tk.shrink(step, out, drop_optimizer=True, force=True))
    assert "no optimizer state" not in text
    assert "'optimizer.pt'" in text


@pytest.mark.parametrize(("name", "value"), [(MODEL, ONES), (UNET, ZEROS)])
def test_a_file_and_an_index_rank_as_in_their_library(name, value):
    index = {f"{name}.index.json": {"weight_map": {"w": "shard.safetensors"}}}
    assert_same(tk.load(make("in", {name: ONES, "shard.safetensors": ZEROS} | index)), value)


def stage_0(optimizer, module, **more):
    state = {"module": module, "optimizer": optimizer, "param_shapes": None, **more}
    return make("run", {"latest": "global_step1", "global_step1/mp_rank_00_model_states.pt": state})


def test_the_flat_masters_of_deepspeeds_stage_0():
    state = {"a": torch.rand(3, 2), "frozen": torch.rand(2), "b": torch.rand(4), "c": torch.rand(5)}
    groups = [state["b"], torch.cat([state["a"].flatten(), state["c"]])]
    halves = {name: value.half() for name, value in state.items()}
    got = tk.load(stage_0({"fp32_groups_flat": groups}, halves))
    assert_same(dict(got), state | {"frozen": halves["frozen"]})


def test_masters_that_cannot_be_told_apart_are_not_guessed():
    halves = {"a": torch.ones(2).bfloat16(), "b": torch.ones(2).bfloat16()}
    run = stage_0({"fp32_groups": [[torch.full((2,), 1 + at / 1e4)] for at in (1, 2)]}, halves)
    assert "16-bit weights" in str(tk.convert(run, "out.pt"))
    assert_same(dict(torch.load("out.pt")), halves)


@every_command
def test_lightnings_record_stays_around_the_weights(command):
    record = {"pytorch-lightning_version": "2.6.6", "hyper_parameters": {"width": 4}}
    command(stage_0(None, ONES, ds_version="0.20.3", **record), "one.ckpt")
    saved = torch.load("one.ckpt")
    assert_same(dict(saved.pop("state_dict")), ONES)
    assert saved == record
    tk.convert("run", "flat.pt", key="state_dict")
    assert_same(dict(torch.load("flat.pt")), ONES)


@pytest.mark.parametrize("index", ['{"unet": ["diffus', "[]"])
def test_a_pipeline_with_a_damaged_index_is_not_written_in_part(index):
    with pytest.raises(tk.CorruptError, match=r"model_index\.json is damaged"):
        tk.convert(make("in", PIPELINE | {"model_index.json": index}), "out")
    assert not os.path.exists("out")
