import sys

from benchmarks import gpu
from tests.support import needs_cuda


@needs_cuda
def test_the_benchmark_gives_every_row(tmp_path, monkeypatch, capsys):
    small = gpu.model_of(3, 4096)
    monkeypatch.setattr(gpu, "model_of", lambda *_: small)
    monkeypatch.setattr(sys, "argv", ["gpu", "--rounds=1", f"--folder={tmp_path}"])
    gpu.main()
    jobs = [line.split(" | ")[1] for line in capsys.readouterr().out.splitlines()[4:]]
    assert jobs == ["save", "load", "load_into", "Checkpointer's pause"] * 2
