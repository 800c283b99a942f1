"""What is saved and loaded, and functions that set up a job and return it to be timed."""

import itertools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import numpy as np
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorkeep
from benchmarks.contestants import LOAD, SAVE, sync, touch


class OwnTime(float):
    """The seconds that a job reports, where only parts of it count."""


def noise(count):
    """Random values, made faster than by drawing each one."""
    block = torch.rand(min(count, 1 << 20))
    return block.repeat(-(-count // len(block)))[:count] if count > len(block) else block


def large(count=64):
    return {f"layer.{index}.weight": noise(4 << 20) for index in range(count)}


def small(count=20_000):
    return {f"layer.{index}.weight": noise(256) for index in range(count)}


def many_runs(folder, _, count=1000):
    for step in range(count):
        (run := folder / "runs" / str(step // 50)).mkdir(parents=True, exist_ok=True)
        torch.save(small(30), run / f"step-{step}.pt")


def long_runs(folder, _, count=1000):
    """The same steps in three layouts. Each has 8 weights, and AdamW's 24 tensors."""
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
    model(noise(16)).sum().backward()
    (optimizer := torch.optim.AdamW(model.parameters())).step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    (folder / "loose").mkdir()
    with tensorkeep.Checkpointer(folder / "ours", keep_last=None) as checkpointer:
        for step in range(1, count + 1):
            checkpointer.save(step, model=model, optimizer=optimizer)
            torch.save(state | {"step": step}, folder / f"loose/step-{step}.pt")
            (at := folder / f"trainer/checkpoint-{step}").mkdir(parents=True)
            safetensors.torch.save_file(state["model"], at / "model.safetensors")
            torch.save(state["optimizer"], at / "optimizer.pt")
            for name in ("scheduler.pt", "rng_state.pth", "training_args.bin"):
                torch.save({"step": step}, at / name)
            (at / "trainer_state.json").write_text(json.dumps({"global_step": step}))


def views(count=64):
    flat = noise(400_000_000)
    step, size = len(flat) // count, len(flat) * 6 // 100 // count
    return {f"view.{index}": flat[index * step :][:size] for index in range(count)}


def rows_of_one_storage(count):
    return {f"row.{at}": row for at, row in enumerate(noise(count * 512).view(-1, 256)[::2])}


def columns():
    return {"columns": noise(1 << 28).view(-1, 16384)[:, 1024:3072]}


def gpt2_training_state():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(16)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def saving(make, names, *, synced=False):
    def setup(name, folder):
        state, path = make(), folder / "output"

        def job():
            SAVE[name](state, path)
            if synced:
                sync(path)

        return (
            partial(tensorkeep.save, state, path, durable=True)
            if synced and name == "tensorkeep"
            else job
        )

    return {name: partial(setup, name) for name in names}


def writing(make, names):
    def prepare(folder, contestants):
        state = make()
        for name in (name for name in names if name in (*contestants, "torch")):
            SAVE[name](state, folder / name)
            sync(folder / name)

    return prepare


def loading(names, *, cold=False, stock_file=False):
    def setup(name, folder):
        path = folder / ("torch" if stock_file and name == "tensorkeep" else name)
        if cold:
            sync(path, evict=True)
        return lambda: touch(LOAD[name](path))

    return {name: partial(setup, name) for name in names}


def on_file(name, function):
    return lambda folder: partial(function, folder / name)


def cloning_first(make, save):
    def setup(folder):
        state = make()
        return lambda: save({name: t.clone() for name, t in state.items()}, folder / "output")

    return setup


def saving_gpt2(name, folder):
    return partial(SAVE[name], torch.load(folder / "torch"), folder / "output")


def one_of_ours(path):
    with tensorkeep.open(path) as checkpoint:
        return touch(checkpoint.tensors["layer.150.weight"].torch())


def one_of_safetensors(path):
    with safetensors.safe_open(path, "pt") as file:
        return touch(file.get_tensor("layer.150.weight").clone())


def opening(path):
    with tensorkeep.open(path) as checkpoint:
        return len(checkpoint.tensors)


def ten_gigabytes():
    """Only one tensor is ever read, so the others need no memory behind them."""
    state = {f"layer.{index}.weight": torch.empty(8_333_333) for index in range(300)}
    return state | {"layer.150.weight": noise(8_333_333)}


def checkpointer_pause(folder):
    model = torch.nn.ParameterList(large().values())
    checkpointer = tensorkeep.Checkpointer(folder / "output")
    checkpointer.save(1, model=model)
    checkpointer.wait()
    return partial(checkpointer.save, 2, model=model)


def checkpointer_in_background(folder, model):
    checkpointer, steps = tensorkeep.Checkpointer(folder), itertools.count(1)

    def start():
        checkpointer.save(next(steps), model=model)
        return checkpointer.wait

    return start


def dcp_in_background(folder, model):
    steps = itertools.count(1)
    return lambda: (
        dcp.async_save(
            model.state_dict(), checkpoint_id=folder / f"{next(steps)}", no_dist=True
        ).result
    )


def training_beside(saver, *, count_lost):
    """A loop of tiny steps, bound by Python, that goes on while 1 GiB is saved a second time.

    It reports the seconds until the save is done, or how many of those the loop lost.
    """

    def setup(folder):
        torch.set_num_threads(1)
        layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
        optimizer, batch = torch.optim.SGD(layers.parameters(), 1e-3), torch.rand(4, 8)
        start = saver(folder / "output", torch.nn.ParameterList(large().values()))
        start()()

        def train(until):
            steps = 0
            while not until():
                optimizer.zero_grad()
                layers(batch).square().mean().backward()
                optimizer.step()
                steps += 1
            return steps

        def steps_a_second():
            end = time.perf_counter() + 1
            return train(lambda: time.perf_counter() > end)

        def job():
            steps_a_second()
            before, began = steps_a_second(), time.perf_counter()
            with ThreadPoolExecutor(1) as pool:
                steps = train(pool.submit(start()).done)
            seconds = time.perf_counter() - began
            lost = seconds - steps / ((before + steps_a_second()) / 2)
            return OwnTime(max(lost, 1e-3) if count_lost else seconds)

        return job

    return setup


def plain_copy(_):
    state, copies = large(), large()
    return lambda: [copies[name].copy_(tensor) for name, tensor in state.items()]


def loading_into(load):
    def setup(folder):
        model = torch.nn.ParameterList(large().values())
        return partial(load, model, folder / "torch")

    return setup


def command(*words):
    return lambda folder: partial(
        subprocess.run, [sys.executable, *words], cwd=folder, check=True, capture_output=True
    )


def saving_in_a_loop(names, *, replacing=False):
    """The median of three saves in a row. Removing the file before is not counted."""

    def setup(name, folder):
        state, path = large(), folder / "output"
        if replacing:
            SAVE[name](state, path)

        def lap():
            if not replacing:
                path.unlink(missing_ok=True)
            start = time.perf_counter()
            SAVE[name](state, path)
            return time.perf_counter() - start

        return lambda: OwnTime(median(lap() for _ in range(3)))

    return {name: partial(setup, name) for name in names}


def appending(folder):
    def job(batches):
        with tensorkeep.create(folder / "output") as out:
            for rows in batches:
                out.append("features", rows)

    return partial(job, features()["features"].split(4096))


def features():
    return {"features": noise(1 << 28).view(-1, 1024)}


def samples():
    """Each has a shape, a label and a name of its own, so that no two pickles are alike."""
    shapes = [(3, 17 + at % 32, 17 + at // 32) for at in range(1000)]
    return [
        {"image": torch.rand(shape), "label": at, "name": f"sample-{at}"}
        for at, shape in enumerate(shapes)
    ]


def save_each(name, items, folder):
    folder.mkdir()
    for number, item in enumerate(items):
        SAVE[name](item, folder / f"{number}.pt")


def saving_samples(name, folder):
    return partial(save_each, name, samples(), folder / "output")


def writing_samples(folder, contestants):
    for name in contestants:
        save_each(name, samples(), folder / name)


def loading_samples(name, folder):
    paths = sorted((folder / name).iterdir())
    return lambda: [LOAD[name](path) for path in paths]


def plain_dicts():
    return [
        {"id": at, "name": f"sample {at}", "score": at / 7, "tags": ["a", "b"], "seen": at % 2 == 0}
        for at in range(50_000)
    ]


def floats():
    return [at / 7 for at in range(1_000_000)]


def array():
    return {"array": np.random.default_rng(0).random(6_000_000)}


def trusting(names):
    return {name: on_file(name, partial(LOAD[name], weights_only=False)) for name in names}


def saving_records(folder):
    return partial(tensorkeep.save, array(), folder / "output", arrays="records")


def writing_records(folder, _):
    tensorkeep.save(array(), folder / "tensorkeep", arrays="records")
    torch.save(array(), folder / "torch")
