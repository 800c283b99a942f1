"""Changes distilgpt2 with each command that changes weights, and has the real libraries judge.

    python -m benchmarks.weights [MODEL_FOLDER]

Each command runs in a new process, whose peak memory is read from /proc. It needs the packages of
requirements-stacks.txt.
"""

from __future__ import annotations

import copy
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import snapshot_download
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import tensorkeep as tk

PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
ADAPTERS = {
    "LoRA": {"target_modules": "all-linear"},
    "DoRA, also on the embedding": {
        "target_modules": ["c_attn", "c_proj", "wte"],
        "use_dora": True,
    },
    "rsLoRA and a saved head": {
        "target_modules": ["c_fc"],
        "use_rslora": True,
        "modules_to_save": ["lm_head"],
    },
}
MERGE_BY_PEFT = """
from peft import PeftModel; from transformers import AutoModelForCausalLM as Model
model = PeftModel.from_pretrained(Model.from_pretrained("base"), "adapter")
model.merge_and_unload().save_pretrained("peft")
"""


def peak(code: str) -> str:
    printed = subprocess.check_output([sys.executable, "-c", f"{code}\n{PEAK}"], text=True)
    return f"{int(printed.split()[-1]) >> 10:,}"


def ours(call: str) -> str:
    without_torch = "import sys; sys.modules['torch'] = None; import tensorkeep as tk"
    return peak(f"{without_torch}; print({call}, file=sys.stderr)")


def growth(function: Callable[..., object], *args: object, **options: object) -> str:
    """Of the peak, for a call that works on live tensors."""
    Path("/proc/self/clear_refs").write_text("5")
    before = Path("/proc/self/status").read_text()
    function(*args, **options)
    after = Path("/proc/self/status").read_text()
    low, high = (int(each.split("VmHWM:")[1].split()[0]) for each in (before, after))
    return f"{high - low >> 10} more"


def model(folder: str) -> torch.nn.Module:
    return AutoModelForCausalLM.from_pretrained(folder)


def gap(got: dict[str, torch.Tensor], wanted: dict[str, torch.Tensor]) -> str:
    return f"{max((got[name] - wanted[name]).abs().max() for name in wanted):.1g}"


def train(network: torch.nn.Module, **batch: torch.Tensor) -> None:
    optimizer = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], 1e-3)
    for _ in range(3):
        optimizer.zero_grad()
        network(**batch).loss.backward()
        optimizer.step()


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    torch.manual_seed(0)
    tokens = AutoTokenizer.from_pretrained("base")(
        "The checkpoint you meant to save.", return_tensors="pt"
    ).input_ids
    row("work", "peak MiB", "largest error")
    for title, options in ADAPTERS.items():
        trained = get_peft_model(model("base"), LoraConfig(r=16, **options))
        train(trained, input_ids=tokens, labels=tokens)
        trained.save_pretrained("adapter")
        memory = ours("tk.apply('base', 'adapter', 'merged', force=True)")
        wanted = PeftModel.from_pretrained(model("base"), "adapter").merge_and_unload()
        row(f"merge {title}", memory, gap(model("merged").state_dict(), wanted.state_dict()))
        if title == "LoRA":
            row("the same by PEFT", peak(MERGE_BY_PEFT), "")
    base = model("base").state_dict()

    prune = "lambda n, t: t.numpy() * (abs(t.numpy()) > 0.05) if 'mlp' in n else t"
    memory = ours(f"tk.transform('base', 'pruned', {prune})")
    wanted = {n: t * (t.abs() > 0.05) if "mlp" in n else t for n, t in base.items()}
    row("transform: prune each MLP", memory, gap(model("pruned").state_dict(), wanted))

    memory = ours("tk.average(['base', 'peft'], 'negated/', weights=[2, -1])")
    wanted = {n: 2 * base[n].double() - t.double() for n, t in model("peft").state_dict().items()}
    row("average: subtract a task vector", memory, gap(model("negated").state_dict(), wanted))

    classifier = AutoModelForSequenceClassification.from_pretrained("base")
    classifier.transformer.save_pretrained("backbone")
    train(classifier, input_ids=tokens, labels=torch.tensor([1]))
    classifier.save_pretrained("classifier")
    compared = len(tk.diff("backbone", "classifier").tensors)
    row(
        f"diff with a classifier: {compared} compared",
        ours("tk.diff('backbone', 'classifier')"),
        "",
    )

    memory = ours("tk.edit('base', 'titled/', set={'__metadata__.title': 'distilgpt2'})")
    row("edit the metadata", memory, gap(model("titled").state_dict(), base))

    memory = ours("tk.convert('base', 'sharded', to='dcp')")
    dcp.load(loaded := {n: torch.empty_like(t) for n, t in base.items()}, checkpoint_id="sharded")
    row("convert to DCP", memory, gap(loaded, base))

    memory = growth(tk.save, base, "saved.safetensors")
    row("save as safetensors", memory, gap(torch.load("saved.safetensors"), base))

    grown = copy.deepcopy(model("peft"))  # whose memory is its own, and not the file's
    grown.resize_token_embeddings(50_300, mean_resizing=False)
    memory = growth(tk.load_into, grown, "base", resize="wte.weight", ignore="attn.bias")
    rows = {name: tensor[:50_257] for name, tensor in grown.state_dict().items()}
    row("load_into a grown embedding", memory, gap(rows, base))

    torch.save({"ema": {"shadow_params": [*model("base").parameters()]}}, "ema.pt")
    memory = growth(tk.load_into, tuned := copy.deepcopy(model("peft")), "ema.pt", key="ema")
    row("load_into from an EMA's list", memory, gap(tuned.state_dict(), base))


if __name__ == "__main__":
    files = ["*.json", "*.txt", "model.safetensors"]
    source = Path(
        *sys.argv[1:] or [snapshot_download("distilbert/distilgpt2", allow_patterns=files)]
    ).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        Path("base").symlink_to(source)
        main()
