"""`apply` with an adapter, against PEFT's own `merge_and_unload`."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tensorkeep as tk
from tests.support import run_python, storage_id

pytestmark = [pytest.mark.stacks, pytest.mark.filterwarnings("ignore")]
TOKENS = torch.arange(1, 9).view(2, 4)
WEIGHTS = "adapter/adapter_model.safetensors"


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorkeep.tools.merge.PIECE", 100)  # so that a weight has several blocks
    torch.manual_seed(0)


def gpt2(kind="GPT2LMHeadModel", **options):
    import transformers

    sizes = {"vocab_size": 40, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, pad_token_id=0, **options
    )
    return getattr(transformers, kind)(config)


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, num_attention_heads=2, **sizes, **options))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=40, decoder_start_token_id=0, **sizes))


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    return BertForMaskedLM(BertConfig(vocab_size=40, num_attention_heads=2, **sizes))


def layers():
    convolutions = {
        "c1": nn.Conv1d(3, 5, 3),
        "c2": nn.Conv2d(4, 4, (3, 2)),
        "c3": nn.Conv3d(2, 3, 2),
    }
    rest = {"point": nn.Conv2d(4, 6, 1), "fc": nn.Linear(7, 7), "table": nn.Embedding(30, 30)}
    others = {"norm": nn.BatchNorm1d(3), "attention": nn.MultiheadAttention(8, 2)}
    return nn.ModuleDict(convolutions | rest | others)


def adapt(model, saving=None, **options):
    """Saves an adapter for `model`, and gives PEFT's loading of it."""
    from peft import LoraConfig, PeftModel, get_peft_model

    trained = get_peft_model(
        copy.deepcopy(model), LoraConfig(**{"r": 4, "lora_alpha": 6, **options})
    )
    for parameter in (each for each in trained.parameters() if each.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    trained.save_pretrained("adapter", **saving or {})
    return PeftModel.from_pretrained(copy.deepcopy(model), "adapter").eval()


def assert_loads_as(expected, folder="merged"):
    model, info = type(expected).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)
    return model


def edit_config(**changes):
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


GPT2 = {"target_modules": ["c_attn", "c_proj"]}
LLAMA = {"target_modules": ["q_proj", "o_proj", "down_proj"]}
PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"^model\.layers\.1.*": 3},
    "alpha_pattern": {"0.self_attn.o_proj": 1},
}
KINDS = {
    "lora": (llama, LLAMA),
    "rslora with patterns": (llama, LLAMA | PATTERNS | {"use_rslora": True}),
    "dora": (
        llama,
        {"target_modules": [*LLAMA["target_modules"], "embed_tokens"], "use_dora": True},
    ),
    "modules to save": (llama, LLAMA | {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "transposed": (gpt2, GPT2 | {"bias": "all"}),
    "transposed dora": (gpt2, GPT2 | {"use_dora": True}),
    "bias of lora": (gpt2, GPT2 | {"lora_bias": True}),
    "square and transposed beside a linear": (gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),
    "tied embedding": (gpt2, {"target_modules": ["wte"]}),
    "both tied": (gpt2, {"target_modules": ["wte", "lm_head"], "use_dora": True}),
    "head untied": (gpt2, GPT2 | {"modules_to_save": ["lm_head"]}),
    "embedding untied": (gpt2, GPT2 | {"modules_to_save": ["wte"]}),
    "copy beside an adapted head": (
        gpt2,
        {"target_modules": ["lm_head"], "modules_to_save": ["wte"]},
    ),
    "tied bias": (bert, {"target_modules": ["query"], "bias": "all"}),
    "tied bias, untied": (bert, {"target_modules": ["query"], "modules_to_save": ["cls"]}),
    "encoder and decoder": (t5, {"target_modules": ["q", "wo", "lm_head"]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_is_what_peft_merges(kind):
    make, options = KINDS[kind]
    (model := make()).save_pretrained("base", max_shard_size="8KB")
    expected = adapt(model, **options).merge_and_unload()
    tk.apply("base", "adapter", "merged")
    merged = assert_loads_as(expected)
    assert merged.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}])
def test_every_kind_of_layer_in_a_training_checkpoint(options):
    model = layers()
    torch.save(
        {"net": {f"module.{k}": v for k, v in model.state_dict().items()}, "step": 3}, "base.pt"
    )
    targets = [
        name
        for name in model
        if name != "norm" and not ("use_dora" in options and name == "attention")
    ]
    peft = adapt(model, {"safe_serialization": False}, target_modules=targets, **options)
    tk.apply("base.pt", "adapter/adapter_model.bin", "merged.pt")
    merged = torch.load("merged.pt")
    wanted = {f"module.{k}": v for k, v in peft.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(merged, {"net": wanted, "step": 3})


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_scaled_merge_into_bfloat16_is_rounded_once(use_dora):
    from peft.helpers import rescale_adapter_scale

    (model := llama().bfloat16()).save_pretrained("base")
    peft = adapt(model.float(), **LLAMA, use_dora=use_dora, modules_to_save=["lm_head"])
    with rescale_adapter_scale(peft, 0.5):
        expected = peft.merge_and_unload().bfloat16().state_dict()
    tk.apply("base", "adapter", "merged", scale=0.5)
    merged = load_file("merged/model.safetensors")
    torch.testing.assert_close(merged, expected, rtol=2**-7, atol=0)
    assert sum((merged[name] != expected[name]).sum() for name in merged) <= 1


def test_ties_stay_in_a_file_that_has_them():
    torch.save((model := gpt2()).state_dict(), "base.pt")
    expected = adapt(model, target_modules=["lm_head"]).merge_and_unload().state_dict()
    report = tk.apply("base.pt", "adapter", "merged.pt")
    merged = torch.load("merged.pt")
    torch.testing.assert_close(merged, expected)
    assert storage_id(merged["lm_head.weight"]) == storage_id(merged["transformer.wte.weight"])
    assert "are one tensor" in str(report)


def test_an_adapter_that_tied_layers_share_is_added_once():
    """PEFT 0.22 adds it twice, so the judge here is the model with its adapter unmerged."""
    (model := llama(tie_word_embeddings=True)).save_pretrained("base")
    peft = adapt(model, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    assert not tk.apply("base", "adapter", "merged").notes
    merged = type(model).from_pretrained("merged")
    assert merged.lm_head.weight is merged.model.embed_tokens.weight
    torch.testing.assert_close(merged(TOKENS).logits, peft(TOKENS).logits)


@pytest.mark.parametrize("modules", [None, ["lm_head"]])
def test_a_grown_vocabulary_comes_with_its_tokenizer(modules):
    (model := gpt2()).save_pretrained("base")
    model.resize_token_embeddings(44, mean_resizing=False)
    peft = adapt(model, {"save_embedding_layers": True}, **GPT2, modules_to_save=modules)
    for folder in ("base", "adapter"):
        Path(folder, "tokenizer.json").write_text(f'"{folder}"')
    tk.apply("base", "adapter", "merged")
    assert_loads_as(peft.merge_and_unload())
    assert Path("merged/tokenizer.json").read_text() == '"adapter"'


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.transformer])
def test_a_classifier_gets_its_head(part):
    part(gpt2()).save_pretrained("base")
    model = type(gpt2("GPT2ForSequenceClassification")).from_pretrained("base", num_labels=3)
    expected = adapt(model, **GPT2, task_type="SEQ_CLS").merge_and_unload()
    tk.apply("base", "adapter", "merged")
    assert assert_loads_as(expected).config.architectures == ["GPT2ForSequenceClassification"]


def with_tensors(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


def rename(old, new):
    return lambda: with_tensors(
        WEIGHTS, lambda all: {k.replace(old, new): v for k, v in all.items()}
    )


def put(path, name, tensor):
    return lambda: with_tensors(path, lambda tensors: tensors | {name: tensor})


Q = "model.layers.0.self_attn.q_proj"
FAULTS = {
    "no place for 'model.layers.7": rename("layers.1", "layers.7"),
    "no place for 'other.weight'": put(WEIGHTS, "other.weight", torch.ones(1)),
    r"float32\[3\] in the adapter": put(WEIGHTS, "model.norm.weight", torch.ones(3)),
    "do not fit the base's weight": put("base/model.safetensors", f"{Q}.weight", torch.ones(9, 16)),
    "base: it is quantized": put(
        "base/model.safetensors", f"{Q}.weight", torch.ones(16, 16).char()
    ),
    "NaN or infinity": put(WEIGHTS, f"base_model.model.{Q}.lora_A.weight", torch.ones(4, 16) / 0),
    "no adapter_config": lambda: Path("adapter/adapter_config.json").unlink(),
    "kind 'IA3'": lambda: edit_config(peft_type="IA3"),
    "at rank 2": lambda: edit_config(r=2),
    "magnitude_vector": lambda: edit_config(use_dora=True),
    "no valid lora_alpha": lambda: edit_config(alpha_pattern={"(": 1}),
    "changed copy": lambda: edit_config(init_lora_weights="pissa"),
    "sets 'layer_replication'": lambda: edit_config(layer_replication=[[0, 2], [1, 2]]),
    "sets 'from_a_later_release'": lambda: edit_config(from_a_later_release=True),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sound"))
        (model := llama()).save_pretrained("base")
        return folder, adapt(model, **LLAMA).merge_and_unload()


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_be_merged_writes_nothing(cause, sound):
    shutil.copytree(sound[0], ".", dirs_exist_ok=True)
    FAULTS[cause]()
    with pytest.raises(tk.TensorkeepError, match=cause):
        tk.apply("base", "adapter", "merged")
    assert {path.name for path in Path().iterdir()} == {"adapter", "base"}


def test_the_command_needs_no_torch(sound):
    shutil.copytree(sound[0], ".", dirs_exist_ok=True)
    printed = run_python("""
        from tests.formats.digests import block_torch
        block_torch()
        from tensorkeep.cli.main import main
        assert main(["apply", "base", "adapter", "-o", "merged", "--json"]) == 0
    """)
    assert len(json.loads(printed)["merged"]) == 6
    assert_loads_as(sound[1])


def test_transform_keeps_a_config_true():
    (model := gpt2()).save_pretrained("base")
    tk.transform("base", "merged", lambda name, tensor: tensor[:30] if "wte" in name else tensor)
    model.resize_token_embeddings(30)
    assert_loads_as(model)


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's /proc")
def test_memory_grows_with_neither_the_base_nor_the_adapter():
    base = {"wte.weight": torch.ones(128_000, 2048, dtype=torch.bfloat16)}
    shapes = {"wte.lora_embedding_A": (128, 128_000), "wte.lora_embedding_B": (2048, 128)}
    shapes["wte.lora_magnitude_vector"] = (2048,)
    for number in range(40):
        base[f"{number}.weight"] = torch.ones(128, 16_384, dtype=torch.bfloat16)
        parts = {"A.weight": (128, 16_384), "B.weight": (128, 128), "magnitude_vector": (128,)}
        shapes |= {f"{number}.lora_{part}": shape for part, shape in parts.items()}
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"peft_type":"LORA","r":128,"use_dora":true}')
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, WEIGHTS)
    save_file(base, "base.safetensors")
    peak = run_python("""
        import tensorkeep as tk
        tk.apply("base.safetensors", "adapter", "merged.safetensors")
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """)
    assert int(peak) < 256 << 10
