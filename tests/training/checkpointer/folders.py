"""Looks into the folder of a run, and damages it."""

import os

import torch


def steps(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step-*.pt"))


def path(folder, step):
    return folder / f"step-{step:08d}.pt"


def flip(file):
    data = bytearray(file.read_bytes())
    data[data.index(torch.full((64,), 1.5).numpy().tobytes())] ^= 1
    file.write_bytes(data)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)
