"""Whole runs, resumed in other processes."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch

import tensorkeep as tk
from tests.support import ROOT, assert_same, needs_posix, run_python
from tests.training.runs import CASES, Run


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, uninterrupted = tmp_path_factory.mktemp("runs"), {}
    for case in CASES:
        run = Run(*case, seed=0)
        run.train(3)
        with tk.Checkpointer(folder / "-".join(case)) as checkpointer:
            checkpointer.save(3, **vars(run))
            run.train(3)
        uninterrupted[case] = run.state()
    run_python("import sys, tests.training.runs as runs; runs.resume_all(sys.argv[1])", folder)
    return folder, uninterrupted, torch.load(folder / "resumed.pt")


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_a_resumed_run_matches_bit_for_bit(outcomes, case):
    folder, uninterrupted, resumed = outcomes
    assert resumed[case]["optimizer"]["state"]
    assert all(weight.isfinite().all() for weight in resumed[case]["model"].values())
    assert_same(resumed[case], uninterrupted[case])
    saved = torch.load(folder / "-".join(case) / "step-00000003.pt", weights_only=True)
    Run(*case, seed=2).optimizer.load_state_dict(saved["optimizer"])


@needs_posix
def test_the_example_ends_the_same_after_kill_9(tmp_path, capsys):
    example = ROOT / "examples" / "resume.py"
    command = [sys.executable, example, tmp_path / "killed"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("step 60:") for line in process.stdout)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    train = runpy.run_path(str(example))["train"]
    resumed = train(tmp_path / "killed")
    assert 40 <= int(capsys.readouterr().out.splitlines()[0].split()[-1]) < 300
    assert resumed == train(tmp_path / "whole")


@needs_posix
def test_fork_sigterm_and_exit(tmp_path):
    code = """
        import atexit, os, signal, sys, time, torch, tensorkeep as tk
        from tensorkeep.files import system

        os.chdir(sys.argv[1])
        sync = system.sync
        system.sync = lambda fd: (time.sleep(0.2), sync(fd))

        parent = tk.Checkpointer("parent")
        parent.save(1, x=torch.ones(3))
        parent.save_if_terminated(1)
        if not (child := os.fork()):
            parent.wait()
            os.kill(os.getpid(), signal.SIGTERM)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        parent.close()

        atexit.register(lambda: tk.Checkpointer("atexit").save(3, x=torch.ones(3)))

        terminated = tk.Checkpointer("terminated")
        try:
            for step in range(100):
                if step == 5:
                    os.kill(os.getpid(), signal.SIGTERM)
                terminated.save_if_terminated(step, x=torch.ones(3))
        finally:
            tk.Checkpointer("unawaited").save(2, x=torch.ones(3))
    """
    command = [sys.executable, "-c", f"if True:\n{code}", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout) == (143, f"{-signal.SIGTERM}\n"), done.stderr
    steps = {"parent": 1, "unawaited": 2, "atexit": 3, "terminated": 5}
    assert {name: tk.Checkpointer(tmp_path / name).restore().step for name in steps} == steps


def test_a_failure_that_nobody_saw_fails_the_process(tmp_path):
    code = """
        import atexit, multiprocessing, os, resource, signal, sys, torch, tensorkeep as tk

        os.chdir(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

        def train(size, close=False):
            checkpointer = tk.Checkpointer(f"run-{size}")
            checkpointer.save(1, x=torch.ones(size))
            try:
                close and checkpointer.close()
            except OSError:
                pass

        for arguments in [(1,), (50_000,), (50_000, True)]:
            child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
            child.start(), child.join()
            print(child.exitcode)
        log = open("log", "w")
        atexit.register(print, "not flushed", file=log)
        train(50_000)
        sys.exit(0)
    """
    command = [sys.executable, "-c", f"if True:\n{code}", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, done.stdout.split()) == (120, ["0", "1", "0"]), done.stderr
    assert "File too large" in done.stderr
    assert "could not save the last checkpoint" in done.stderr
    assert (tmp_path / "log").read_text() == "not flushed\n"
    assert os.listdir(tmp_path / "run-1") == ["step-00000001.pt"]
