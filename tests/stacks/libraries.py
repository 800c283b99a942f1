"""Tiny models that each library saves and loads by itself."""

import shutil

import diffusers
import lightning
import peft
import sentence_transformers
import torch
import transformers
from sentence_transformers.sentence_transformer import modules
from torch import nn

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
    return diffusers.UNet2DModel(
        4, block_out_channels=[4], norm_num_groups=2, attention_head_dim=2, **blocks
    )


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
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(folder / "bert")
    tokenizer().save_pretrained(folder / "bert")
    layers = [modules.Transformer(str(folder / "bert")), modules.Pooling(8, "cls")]
    layers += [modules.Dense(8, 3), modules.Normalize()]
    sentence_transformers.SentenceTransformer(modules=layers).save(
        str(folder), create_model_card=False
    )
    shutil.rmtree(folder / "bert")


def load_sentences(folder):
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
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
        max_epochs=epochs,
        enable_model_summary=False,
        callbacks=best,
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    batches = torch.utils.data.DataLoader(torch.ones(2, 3), batch_size=2)
    trainer.fit(Lit(5), batches, batches)
    return trainer


def save_lightning(folder):
    fit(folder, accelerator="cpu").save_checkpoint(folder / "last.ckpt")


KINDS = {  # how to save, how to load, and the checkpoint in the folder if that is a file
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
