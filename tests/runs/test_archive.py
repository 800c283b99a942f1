"""`archive --keep-last` beside a job that is still running."""

import shutil

import fsspec
import pytest

import tensorkeep as tk
from tensorkeep.archiving import archive as archiving
from tensorkeep.cli.main import main
from tests.runs.writers import Training, cut_short, damage, every_layout, saved, told


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def tka(tmp_path):
    return tmp_path / "run.tka"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def numbers(run):
    return [step.number for step in tk.steps(run)]


@every_layout
def test_the_same_command_again_and_again(kind, run, tka, tmp_path):
    write, written = getattr(Training(), kind), {}
    for number in range(1, 6):
        write(run, number)
        with (run / "train.log").open("a") as log:
            print(number, file=log)
        written |= contents(run)
        assert main(["archive", str(run), str(tka), "--add", "--remove", "--keep-last", "2"]) == 0
        assert numbers(run) == [n for n in (number - 1, number) if n]
    assert not tk.archive(run, tka, add=True, remove=True, keep_last=2).added
    assert told(tka, verify=True) == [(n, "sound", True) for n in (1, 2, 3)]
    tk.extract(tka, out := tmp_path / "out")
    assert contents(out) | contents(run) == written
    assert {path.name for path in contents(out).keys() & contents(run).keys()} == {"train.log"}


@pytest.mark.parametrize("kind", ["trainer", "loose"])
@pytest.mark.parametrize("fault", ["cut short", "damaged", "diverged"])
def test_unfinished_steps_stay_and_so_does_the_last_resumable(kind, fault, run, tka):
    steps = saved(kind, run, (7, 8, 9, 10), fill=float("nan") if fault == "diverged" else None)
    cut_short(kind, steps[0])
    if fault == "cut short":
        cut_short(kind, steps[-1])
    elif fault == "damaged":
        damage(steps[-1])
    report = tk.archive(run, tka, remove=True, keep_last=1)
    assert (numbers(run), numbers(tka), report.complete) == ([7, 9, 10], [8], True)
    assert list(report.steps_left) == [steps[n].name for n in (0, 2, 3)]
    assert tk.latest(run) == str(steps[2])


def test_a_rolled_back_checkpointer_resumes_afterwards(run, tka):
    training = Training()
    state = {"model": training.model, "optimizer": training.optimizer}
    with tk.Checkpointer(run, keep_last=9) as checkpointer:
        for step in (10, 20, 30):
            training.advance()
            checkpointer.save(step, **state)
        checkpointer.restore(step=20, **state)
        checkpointer.save(25, **state)
        checkpointer.wait()
        records = list(run.glob("rollback-*"))
        assert tk.archive(run, tka, remove=True, keep_last=1).removed
    assert records
    assert all(record.exists() for record in records)
    assert tk.Checkpointer(run).restore(**state).step == 25


def test_nothing_is_removed_if_the_step_that_stays_has_gone_meanwhile(run, tka, monkeypatch):
    steps, store = saved("trainer", run), archiving._store
    monkeypatch.setattr(archiving, "_store", lambda *a: shutil.rmtree(steps[-1]) or store(*a))
    report = tk.archive(run, tka, remove=True, keep_last=1)
    assert (report.removed, report.complete, numbers(run)) == ([], False, [8, 9])


def test_a_dry_run_tells_what_is_then_done(run, tka):
    saved("trainer", run)
    for name in ("wandb/a/b.txt", "checkpoint-8/events.log"):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_text(name)
    before, options = contents(run), {"remove": True, "exclude": ["wandb/", "events.log"]}
    planned = tk.archive(run, tka, dry_run=True, **options)
    assert (contents(run), tka.exists()) == (before, False)
    assert "would add 21 files and remove 21 originals" in str(planned)
    done = tk.archive(run, tka, **options)
    assert (done.added, done.removed) == (planned.added, planned.removed)
    assert done.excluded == ["checkpoint-8/events.log", "wandb"]
    assert sorted(path.name for path in contents(run)) == ["b.txt", "events.log"]


def test_from_a_url_or_an_archive(run, tka, tmp_path):
    saved("trainer", run)
    for path, data in contents(run).items():
        fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/{path.as_posix()}", data)
    tk.archive(run, tka)
    for source in (f"memory://{tmp_path.name}", tka):
        tk.archive(source, older := tmp_path / "b.tka", keep_last=1, exclude="*-8", force=True)
        assert numbers(older) == [9]
    with pytest.raises(tk.UsageError, match="keep_last"):
        tk.archive(run, tmp_path / "c.tka", keep_last=-1)


def test_no_pointer_goes_into_an_archive_of_older_steps(run, tka, tmp_path):
    """Extracted over the run, it would send the job back."""
    saved("megatron", run)
    tk.save({"step": 10}, run / "latest_train_state.pt")
    tk.archive(run, tka, keep_last=1)
    tk.extract(tka, out := tmp_path / "out")
    assert sorted(path.name for path in out.iterdir()) == ["iter_0000008", "iter_0000009"]
