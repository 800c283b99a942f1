"""Adapters of real PEFT, against its own loader."""

import os

import pytest
import torch

import tensorkeep as tk
from tests.support import assert_same

pytestmark = pytest.mark.stacks
TOKENS = torch.arange(8).view(2, 4)
LORA = {"target_modules": ["q_proj", "v_proj"]}
KINDS = {
    "lora": ("LoraConfig", LORA),
    "dora": ("LoraConfig", {**LORA, "use_dora": True}),
    "head": ("LoraConfig", {**LORA, "modules_to_save": ["lm_head"]}),
    "embedding": ("LoraConfig", {"target_modules": ["embed_tokens"]}),
    "tokens": ("LoraConfig", {**LORA, "trainable_token_indices": [1, 2]}),
    "ia3": ("IA3Config", {**LORA, "feedforward_modules": []}),
    "loha": ("LoHaConfig", LORA),
    "vera": ("VeraConfig", LORA),
    "prompt": ("PromptTuningConfig", {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}),
    "prefix": ("PrefixTuningConfig", {"num_virtual_tokens": 2, "task_type": "CAUSAL_LM"}),
}


def base(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=61, num_attention_heads=2, **sizes))


def config(kind):
    import peft

    name, options = KINDS[kind]
    return getattr(peft, name)(**options)


def adapted(kind, seed, name="default", base_seed=0):
    from peft import get_peft_model

    model = get_peft_model(base(base_seed), config(kind), adapter_name=name)
    torch.manual_seed(seed)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data.normal_(std=0.3)
    return model


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=TOKENS).logits


@pytest.mark.parametrize("kind", KINDS)
def test_load_into_takes_an_adapters_folder(tmp_path, kind):
    from peft import PeftModel

    options = {"safe_serialization": kind != "dora", "save_embedding_layers": kind == "embedding"}
    adapted(kind, seed=1).save_pretrained(tmp_path, **options)
    expected = logits(PeftModel.from_pretrained(base(), tmp_path))
    model = adapted(kind, seed=2, name="mine")
    assert not torch.equal(logits(model), expected)
    report = tk.load_into(model, tmp_path)
    assert torch.equal(logits(model), expected)
    assert report.missing == report.unexpected == ()


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_it_goes_into_the_active_adapter_also_of_a_plain_transformers_model(tmp_path):
    saved = adapted("lora", seed=1)
    saved.save_pretrained(tmp_path, save_embedding_layers=False)
    wrapped, plain = adapted("lora", seed=2), base()
    untouched = logits(wrapped)
    wrapped.add_adapter("second", config("lora"))
    for name in ("first", "second"):
        plain.add_adapter(config("lora"), name)
    for model in (wrapped, plain):
        model.set_adapter("second")
        tk.load_into(model, tmp_path)
        assert torch.equal(logits(model), logits(saved))
    wrapped.set_adapter("default")
    assert torch.equal(logits(wrapped), untouched)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    adapted("lora", seed=1).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(tk.MismatchError, match=r"lacks .*lora_magnitude_vector"):
        tk.load_into(adapted("dora", seed=1), tmp_path)
    with pytest.raises(tk.MismatchError, match="no key matches"):
        tk.load_into(base(), tmp_path)


def test_a_lora_run_is_kept_at_the_size_of_its_adapter(tmp_path):
    model, again = adapted("head", seed=1), adapted("head", seed=2)
    with tk.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        checkpointer.save(1, model=model)
        restored = checkpointer.restore(model=again)
        with pytest.raises(tk.MismatchError, match="another base"):
            checkpointer.restore(model=adapted("head", seed=2, base_seed=1))
    assert_same(again.state_dict(), model.state_dict())
    trainable = sum(each.nbytes for each in model.parameters() if each.requires_grad)
    assert trainable < os.path.getsize(restored.path) < trainable + 30_000


def with_torchao():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := torch.nn.Sequential(torch.nn.Linear(256, 256)), Int8WeightOnlyConfig())
    return model


def with_bitsandbytes():
    from bitsandbytes.nn import Linear4bit

    return Linear4bit(256, 256, quant_type="nf4").to("cpu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("quantized", [with_torchao, with_bitsandbytes])
def test_a_quantized_base_is_left_out_and_recognised(tmp_path, quantized):
    def build(base_seed, seed):
        torch.manual_seed(base_seed)
        frozen = quantized().requires_grad_(False)
        torch.manual_seed(seed)
        return torch.nn.Sequential(frozen, torch.nn.Linear(256, 1))

    model, again, inputs = build(0, 1), build(0, 2), torch.ones(2, 256)
    with tk.Checkpointer(tmp_path, trainable_only=True) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, model=model)
        assert os.path.getsize(checkpointer.restore(model=again).path) < 256 * 256 // 2
        assert torch.equal(again(inputs), model(inputs))
        with pytest.raises(tk.MismatchError, match="another base"):
            checkpointer.restore(model=build(1, 1))
