"""No message advises allowing what runs code, and a rewritten file's foreign names are told."""

import argparse
import os
import subprocess

import pytest
import torch

import tensorkeep as tk
from tests.classes import Net
from tests.support import stock_dumps


class Calls:
    def __init__(self, function):
        self.function = function

    def __reduce__(self):
        return self.function, ("true",)


def messages(data):
    with pytest.warns(tk.OpaqueWarning) as warned:
        loaded = tk.loads(data)
    with pytest.raises(tk.UnsafeError) as refused:
        tk.loads(data, weights_only=True)
    with pytest.raises(tk.UnsafeError) as called:
        loaded[0]()
    return [str(warned[0].message), str(refused.value), str(called.value)]


@pytest.mark.parametrize("function", [os.system, eval, subprocess.Popen, torch.load, stock_dumps])
def test_no_message_advises_allowing_a_function(function):
    for message in messages(stock_dumps([Calls(function)])):
        assert "allow" not in message
        assert "safe_globals" not in message


def test_only_the_classes_beside_it_are_offered():
    for message in messages(stock_dumps([Net(), Calls(os.system)])):
        (advice,) = [sentence for sentence in message.split(". ") if "allow=" in sentence]
        assert "tests.classes.Net" in advice
        assert "system" not in advice


@pytest.mark.parametrize("rewrite", [tk.shrink, tk.convert])
def test_a_rewrite_says_that_its_output_still_names_foreign_code(tmp_path, rewrite):
    obj = {"w": torch.ones(2), "hook": Calls(os.system), "size": torch.Size([1])}
    torch.save(obj, tmp_path / "in.pt")
    (note,) = rewrite(tmp_path / "in.pt", tmp_path / "out.pt").notes
    assert "still names foreign code" in note
    assert "system" in note
    assert "Size" not in note


def test_nothing_is_said_once_it_is_gone(tmp_path):
    src = tmp_path / "in.pt"
    torch.save({"w": torch.ones(2), "args": argparse.Namespace(x=Calls(os.system))}, src)
    assert "system" in str(tk.shrink(src, dry_run=True))
    assert tk.shrink(src, tmp_path / "out.pt", drop="args").notes == []
    assert tk.convert(src, tmp_path / "out.safetensors").notes == []
