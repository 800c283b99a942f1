"""Real signals, at random moments and in bursts: no call ends while one of its threads runs."""

import threading
import weakref
from contextlib import suppress

import pytest

from tensorkeep.files.threads import Workers
from tests.support import needs_linux, run_python

SCRIPT = """
    import _thread, os, random, signal, sys, time
    import numpy as np, tensorkeep as tk
    from tensorkeep.files import threads

    threads.cores = lambda: 4
    os.chdir(sys.argv[1])
    os.mkdir("run")
    state = {str(n): np.full(1 << 20, n, "f4") for n in range(4)}
    tk.save(state, "run/a.pt", arrays="records")

    def create():
        with tk.create("c.pt") as out:
            out.append("rows", state["1"])

    calls = [
        lambda: tk.load("run/a.pt", framework="numpy"),
        lambda: tk.save(state, "b.pt", arrays="records", durable=False),
        lambda: tk.inspect("run/a.pt", stats=True),
        lambda: tk.archive("run", "run.tka", force=True),
        create,
    ]

    def interrupt(_, frame):
        places.append((frame.f_code, frame.f_lasti))
        if len(places) > 1 and places[-2] != places[-1]:
            return  # a person presses Ctrl-C again only once the call is waiting
        while frame and "tensorkeep" not in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        if frame:  # only inside a call, so that this loop itself is never hit
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    random.seed(0)
    for call in calls:
        call()
        began = time.perf_counter()
        call()
        seconds, interrupted = time.perf_counter() - began, 0
        for _ in range(int(sys.argv[2])):
            places = []
            first, again = random.uniform(1e-5, seconds), random.choice([0, 2e-3])
            signal.setitimer(signal.ITIMER_REAL, first, again)
            try:
                call()
            except KeyboardInterrupt:
                interrupted += 1
                assert _thread._count() == 0
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert interrupted
    assert tk.verify("b.pt").ok and tk.verify("c.pt").ok
"""


@needs_linux
@pytest.mark.parametrize("rounds", [20, pytest.param(500, marks=pytest.mark.slow)])
def test_no_thread_outlives_an_interrupted_call(rounds, tmp_path):
    run_python(SCRIPT, tmp_path, rounds)


def test_a_thread_whose_wait_was_cut_short_keeps_its_memory(monkeypatch):
    class Memory:
        pass

    def cut_short(self):
        raise KeyboardInterrupt

    def read():
        with Workers(1) as workers:
            workers.submit(go_on.wait)
            running.append(workers)

    def load():
        memory = Memory()
        references.append(weakref.ref(memory))
        read()

    go_on, running, references = threading.Event(), [], []
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Workers, "_end_threads", cut_short)
        load()
    was_kept = references[0]() is not None
    go_on.set()
    running[0].__exit__(None, None, None)
    assert was_kept
    assert references[0]() is None
