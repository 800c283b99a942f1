"""Sharded checkpoints from real processes, over gloo on loopback. The ranks run ranks.py."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

import tensorkeep as tk
from tests.distributed import ranks
from tests.support import IS_OLD_TORCH, ROOT, run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="it forks, and uses `lo`"),
    pytest.mark.skipif(IS_OLD_TORCH, reason="older versions of FSDP2 need a GPU"),
]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    code = "import sys; from tests.distributed import ranks; ranks.main(sys.argv[1])"
    return root, json.loads(run_python(code, root, env=LOOPBACK))


@pytest.mark.parametrize(
    ("size", "check"),
    [(size, check.__name__) for size, checks in ranks.LAUNCHES.items() for check in checks],
)
def test_on_every_rank(launched, size, check):
    outcomes = [file.read_text() for file in launched[0].glob(f"{check}-*-of-{size}.txt")]
    assert outcomes == ["passed"] * (size - ("killed" in check)), "\n".join(outcomes)


def test_after_the_kill_the_previous_checkpoint_is_the_latest(launched):
    root, codes = launched
    assert codes["2"] == [0, -signal.SIGKILL]
    model = ranks.network(seed=5)
    checkpointer = tk.Checkpointer(root / "killed")
    with pytest.warns(tk.TensorkeepWarning, match="step-00000002"):
        assert checkpointer.restore(model=model, optimizer=None, scheduler=None).step == 1
    assert torch.equal(model[0].weight, ranks.network()[0].weight)


def test_one_process_without_a_group_restores_what_two_saved(launched):
    root, model = launched[0], ranks.network(seed=5)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [9])
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    assert tk.Checkpointer(root / "fsdp").restore(**objects).step == 2
    ranks.assert_close(ranks.whole(objects), torch.load(root / "fsdp-0.pt")[0])


def test_a_checkpointers_folder_consolidates_into_a_file_for_stock(launched, tmp_path):
    root = launched[0]
    tk.convert(root / "fsdp" / "step-00000002", tmp_path / "whole.pt")
    state, saved = torch.load(tmp_path / "whole.pt"), torch.load(root / "fsdp-0.pt")[0]
    torch.testing.assert_close(state["model"], dict(saved["model"]), rtol=0, atol=0)
    assert (state["step"], state["metrics"]) == (2, {"loss": 0.5})


def test_the_example_resumes_under_torchrun_what_one_process_saved(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model(torch.ones(8)).backward()
    optimizer.step()
    with tk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(1, model=model, optimizer=optimizer)

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [ROOT / "examples" / "sharded.py", tmp_path, "--steps=30"]
    environment = os.environ | LOOPBACK
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=240)

    assert done.returncode == 0, done.stderr
    assert "after step 1, with world size 2" in done.stdout
    assert sorted(os.listdir(tmp_path)) == ["step-00000020", "step-00000030"]
    assert tk.load(tmp_path / "step-00000030")["optimizer"]["state"][0]["step"] == 30
