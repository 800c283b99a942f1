"""A Hugging Face Trainer with `attach` and without: how long a save stops it, and what kills do.

Every start is forked from one process that has imported the libraries, so it costs little.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import tensorkeep as tk
from tensorkeep.integrations.transformers import attach

TOKENS = torch.arange(20 * 8).view(20, 8) * 7 % 61
ROWS = [{"input_ids": row, "labels": row} for row in TOKENS]
FORKS = multiprocessing.get_context("forkserver")
PATIENCE = 300  # seconds, after which a start counts as hung


@dataclass(frozen=True)
class Script:
    """A training script with dropout and shuffling, which ends in the middle of an epoch."""

    attached: bool = True
    lora: bool = False
    ranks: int = 1
    width: int = 32
    layers: int = 1
    arguments: dict = field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        sizes = {"vocab_size": 61, "n_positions": 8, "n_embd": self.width, "n_layer": self.layers}
        model = GPT2LMHeadModel(GPT2Config(**sizes, n_head=2, bos_token_id=0, eos_token_id=0))
        if self.lora:
            return get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        return model

    def trainer(self, run, kind=Trainer, callbacks=(), **arguments):
        usual = {"max_steps": 12, "save_steps": 2, "save_total_limit": 2, "use_cpu": True}
        usual |= {"per_device_train_batch_size": 2, "lr_scheduler_type": "constant"}
        usual |= {"learning_rate": 0.01, "report_to": "none", "disable_tqdm": True}
        settings = TrainingArguments(str(run), **usual | self.arguments | arguments)
        data = {"train_dataset": ROWS, "eval_dataset": ROWS[:2]}
        trainer = kind(self.model(), settings, callbacks=list(callbacks), **data)
        if self.attached:
            attach(trainer)
        return trainer

    def train(self, run, rank, news):
        trainer = self.trainer(run, callbacks=[Reporter(news)] if rank == 0 else [])
        run.mkdir(exist_ok=True)
        trainer.train(tk.latest(run) if self.attached else get_last_checkpoint(run))
        return trainer.model.state_dict()


class Reporter(TrainerCallback):
    def __init__(self, news):
        self.news = news

    def on_step_begin(self, args, state, control, **_):
        self.news.send(("step", time.perf_counter()))

    def on_step_end(self, args, state, control, **_):
        self.news.send(("save" if control.should_save else "rest", time.perf_counter()))


def _rank(script, folder, rank, news):
    log = os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    transformers.logging.disable_progress_bar()  # whose lock would outlive a kill
    if script.width < 256:
        torch.set_num_threads(1)
    if script.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(script.ranks))
        os.environ.update(LOCAL_WORLD_SIZE=str(script.ranks), OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        store = f"file://{folder}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=script.ranks)
    weights = script.train(folder / "run", rank, news)
    if rank == 0:
        torch.save(weights, folder / "weights.pt")


class Start:
    """One start of a script, which trains in `folder / "run"`. Iterate to follow it."""

    def __init__(self, script, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "store").unlink(missing_ok=True)
        # Accelerate imports DeepSpeed wherever it is installed.
        FORKS.set_forkserver_preload([__name__, "deepspeed", "torch._dynamo"])
        self._news, theirs = FORKS.Pipe(duplex=False)
        arguments = [(script, folder, rank, theirs) for rank in range(script.ranks)]
        self.ranks = [FORKS.Process(target=_rank, args=each) for each in arguments]
        for rank in self.ranks:
            rank.start()
        theirs.close()

    def __iter__(self):
        while self._news.poll(PATIENCE):
            try:
                yield self._news.recv()
            except EOFError:
                return
        self.kill()
        raise TimeoutError(self.log)

    def kill(self):
        for rank in self.ranks:
            rank.kill()

    def finish(self):
        """The exit status of each rank."""
        list(self)
        for rank in self.ranks:
            rank.join()
        return [rank.exitcode for rank in self.ranks]

    @property
    def log(self):
        return "\n".join(file.read_text() for file in sorted(self.folder.glob("log*")))

    @property
    def bits(self):
        weights = torch.load(self.folder / "weights.pt")
        return {name: each.float().numpy().tobytes() for name, each in weights.items()}


def unbroken(script, folder):
    """The finished start, and its events."""
    events = list(start := Start(script, folder))
    if any(start.finish()):
        raise RuntimeError(start.log)
    return start, events


def pauses(script, folder):
    """The seconds from the end of each step that saves to the beginning of the next."""
    _, events = unbroken(script, folder)
    pairs = pairwise(events)
    return [after - before for (kind, before), (_, after) in pairs if kind == "save"]


def kills(script, folder, count, seed=0):
    """Kill runs `count` times, each until it finishes, and count what came of it."""
    expected, events = unbroken(replace(script, attached=False), folder / "unbroken")
    saves = [moment for kind, moment in events if kind == "save"]
    intervals = [saves[-1] - saves[-2]]
    chance, tally = random.Random(seed), Counter()
    while tally["kills"] < count:
        shutil.rmtree(run := folder / "killed" / "run", ignore_errors=True)
        while True:
            start = Start(script, run.parent)
            if tally["kills"] < count:
                _kill_at_random(start, chance, intervals)
            if not any(codes := start.finish()):
                break
            if min(codes) < 0:
                tally["kills"] += 1
                tally["during a save"] += _is_saving(run)
                tally["left half a step"] += _has_half_a_step(run)
                continue
            print(start.log.strip().splitlines()[-1], file=sys.stderr)
            tally["would not start"] += 1
            shutil.rmtree(get_last_checkpoint(run))  # as a person would, to go on
        tally["runs"] += 1
        tally["other bits"] += start.bits != expected.bits
        tally["leftovers"] += len(os.listdir(run)) != 2
    return tally


def _kill_at_random(start, chance, intervals):
    """Between the beginning of one save and that of the next, and mostly early."""
    skipped, before = chance.randrange(3), None
    for moment in (moment for kind, moment in start if kind == "save"):
        if before:
            intervals.append(moment - before)
        if not skipped:
            time.sleep(statistics.median(intervals) * chance.random() ** 2)
            start.kill()
            return
        skipped, before = skipped - 1, moment


def _is_saving(run):
    return _has_half_a_step(run) or any(run.glob(".*"))


def _has_half_a_step(run):
    return any(step.status != "sound" for step in tk.steps(run))


KINDS = [Script(lora=lora, ranks=ranks) for ranks in (1, 2) for lora in (False, True)]
COUNTED = {
    "kills": "kills",
    "during a save": "kills during a save",
    "left half a step": "kills that left half a step",
    "would not start": "kills after which the run would not start",
    "runs": "runs that were finished",
    "other bits": "runs that ended with other bits than an unbroken one",
}


@contextmanager
def _scratch(options):
    options.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as folder:
        yield Path(folder)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trainer", description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, of four kinds of run")
    parser.add_argument("--saves", type=int, default=5, help="that are timed")
    parser.add_argument("--width", type=int, default=800, help="800 gives steps of 0.55 GB")
    parser.add_argument("--folder", default="build", type=Path, help="on the disk to measure")
    options = parser.parse_args()
    rows = {}
    for attached in (True, False):
        if options.saves:
            # Enough steps between saves that one is written before the next, as in a real run.
            steps = {"save_steps": 10, "max_steps": 10 * options.saves + 1}
            script = Script(attached, width=options.width, layers=6, arguments=steps)
            with _scratch(options) as folder:
                seconds = pauses(script, folder)
                size = tk.steps(folder / "run")[-1].nbytes / 1e9
            for name, pick in (("median", statistics.median), ("longest", max)):
                title = f"{name} pause for a step of {size:.2f} GB"
                rows.setdefault(title, []).append(f"{pick(seconds):.3f} s")
        if options.kills:
            tally = Counter()
            for seed, script in enumerate(KINDS):
                count = len(range(seed, options.kills, len(KINDS)))
                with _scratch(options) as folder:
                    tally += kills(replace(script, attached=attached), folder, count, seed)
            for name, title in COUNTED.items():
                rows.setdefault(title, []).append(str(tally[name]))
    print(f"| Trainer of transformers {transformers.__version__} | attach | stock |")
    print("| --- | --- | --- |")
    for title, cells in rows.items():
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    from benchmarks.trainer import main as imported  # so that the forks find its classes loaded

    imported()
