"""Each library loads what each command wrote from its folder, on a disk or in an archive."""

import json
import shutil

import pytest
import torch
from torch import nn

import tensorkeep as tk

pytestmark = pytest.mark.stacks
lightning = pytest.importorskip("lightning")
diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
sentences = pytest.importorskip("sentence_transformers")
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "vocab_size": 9}
SIZES |= {"num_attention_heads": 2}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "sat", "down"]


def tokenizer():
    return transformers.BertTokenizer(vocab={word: at for at, word in enumerate(WORDS)})


def llama():
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return diffusers.UNet2DModel(4, block_out_channels=[4], norm_num_groups=2, **blocks)


def save_transformers(folder, **options):
    llama().save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)


def load_transformers(folder, **options):
    assert transformers.AutoTokenizer.from_pretrained(folder).tokenize("a cat") == ["a", "cat"]
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def save_adapter(folder):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(llama(), config).save_pretrained(folder)


def load_adapter(folder):
    state = peft.PeftModel.from_pretrained(llama(), folder).state_dict()
    return {name: value for name, value in state.items() if "lora_" in name}


def save_pipeline(folder, **options):
    vae = diffusers.VQModel(block_out_channels=[4], norm_num_groups=2, num_vq_embeddings=4)
    pipeline = diffusers.LDMSuperResolutionPipeline(vae, unet(), diffusers.DDIMScheduler())
    pipeline.save_pretrained(folder, **options)


def load_pipeline(folder, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options)
    return nn.ModuleDict({"unet": pipeline.unet, "vqvae": pipeline.vqvae})


def save_sentences(folder):
    from sentence_transformers.sentence_transformer import modules

    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(folder / "bert")
    tokenizer().save_pretrained(folder / "bert")
    layers = [modules.Transformer(str(folder / "bert")), modules.Pooling(8, "cls")]
    layers += [modules.Dense(8, 3), modules.Normalize()]
    sentences.SentenceTransformer(modules=layers).save(str(folder), create_model_card=False)
    shutil.rmtree(folder / "bert")


def load_sentences(folder):
    model = sentences.SentenceTransformer(str(folder), device="cpu")
    assert model.encode("a cat").shape == (3,)
    assert model[1].get_config_dict()["pooling_mode"] == "cls"
    return model


class Lit(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.layer = nn.Linear(3, width)

    def training_step(self, batch):
        return self.layer(batch.to(self.dtype)).float().square().mean()

    def validation_step(self, batch):
        self.log("loss", abs(self.current_epoch - 1.0))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


def fit(folder, epochs=1, **options):
    best = lightning.pytorch.callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=epochs, callbacks=best, logger=False, enable_progress_bar=False, **options
    )
    trainer.fit(Lit(5), [torch.ones(2, 3)], [torch.ones(2, 3)])
    return trainer


def save_lightning(folder):
    fit(folder, accelerator="cpu").save_checkpoint(folder / "last.ckpt")


LIBRARIES = {  # how to save, how to load, and the checkpoint in the folder if that is a file
    "transformers": (save_transformers, load_transformers, ""),
    "sharded": (lambda f: save_transformers(f, max_shard_size=1000), load_transformers, ""),
    "variant": (
        lambda f: save_transformers(f, max_shard_size=1000, variant="ema"),
        lambda f: load_transformers(f, variant="ema"),
        "",
    ),
    "peft": (save_adapter, load_adapter, ""),
    "unet": (lambda f: unet().save_pretrained(f), diffusers.UNet2DModel.from_pretrained, ""),
    "pipeline": (save_pipeline, load_pipeline, ""),
    "pipeline-bin": (lambda f: save_pipeline(f, safe_serialization=False), load_pipeline, ""),
    "pipeline-variant": (
        lambda f: save_pipeline(f, max_shard_size="5KB", variant="ema"),
        lambda f: load_pipeline(f, variant="ema"),
        "",
    ),
    "sentence-transformers": (save_sentences, load_sentences, ""),
    "lightning": (save_lightning, Lit.load_from_checkpoint, "last.ckpt"),
}


def state_of(loaded):
    state = loaded if isinstance(loaded, dict) else loaded.state_dict()
    return {name: value.double() for name, value in state.items()}


def assert_equal(got, want):
    torch.testing.assert_close(state_of(got), want, rtol=0, atol=0)


@pytest.fixture(scope="module", params=LIBRARIES)
def saved(request, tmp_path_factory):
    """Two models, their states as the library loads them, and an archive of both."""
    (save, load, file), root = LIBRARIES[request.param], tmp_path_factory.mktemp("models")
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
def test_a_model_that_is_cast_in_place_loads_in_its_new_dtype(shard_size, tmp_path):
    save_transformers(tmp_path, max_shard_size=shard_size)
    if shard_size == "1GB":
        tk.shrink_in_place(tmp_path, dtype="float16", force=True)
    else:
        tk.shrink(tmp_path, tmp_path, dtype="float16", force=True)
    assert load_transformers(tmp_path).dtype == torch.float16


@pytest.mark.parametrize("options", [{}, {"to": "pt"}, {"max_shard_size": 1000}])
def test_weights_that_the_config_names(options, tmp_path):
    save_transformers(folder := tmp_path / "in")
    (folder / "model.safetensors").rename(folder / "ema.safetensors")
    save_transformers(folder)
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "ema.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    tk.convert(folder, f"{tmp_path}/out/", **options)
    assert_equal(load_transformers(tmp_path / "out"), state_of(load_transformers(folder)))
