"""Programs and files of every recorded version still work. See `record.py`."""

import io
import pickle
import shutil

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.compatibility import record
from tests.support import assert_same, storage_id

VERSIONS = sorted(record.HERE.glob("[0-9]*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
since_0_2 = pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda folder: folder.name)
since_0_3 = pytest.mark.parametrize("folder", VERSIONS[2:], ids=lambda folder: folder.name)


def test_this_version_is_recorded():
    assert record.HERE / tk.__version__ in VERSIONS, "run python -m tests.compatibility.record"


def test_what_has_left_the_interface_has_an_upgrade_step():
    recorded = set(record.INTERFACE.read_text().splitlines())
    assert not record.broken(recorded), "this breaks programs: name it in CHANGELOG.md's Upgrading"


def test_what_the_manual_shows_is_recorded():
    recorded = set(record.INTERFACE.read_text().splitlines())
    assert record.shown(record.interface()) <= recorded, "run python -m tests.compatibility.record"


def test_the_record_goes_by_the_manual_and_the_newest_upgrade_steps(tmp_path):
    flag, keyword = "$ tensorkeep shrink --keep-newest", "tensorkeep.shrink(keep_newest): required"
    field, other = "tensorkeep.ShrinkReport.tied", "$ tensorkeep edit --keep-newest"
    lines = {flag, keyword, field, other}
    (tmp_path / "README.md").write_text("Run `tensorkeep shrink --keep-newest`. To edit is tied.")
    assert record.shown(lines, tmp_path) == {flag, keyword}
    changelog = (
        "# Changelog\n## 2\n### Gains\n- `edit --keep-newest`\n"
        "### Upgrading\n- `shrink` has no `tied`.\n- `--keep-newest` stays.\n"
        "## 1\n### Upgrading\n- `shrink --keep-newest` is gone.\n"
    )
    assert record.accounted_for(lines, changelog) == {field}


@each_version
@pytest.mark.parametrize("load", [tk.load, torch.load])
def test_saved_files(folder, load):
    loaded = load(folder / "saved.pt", weights_only=True)
    assert_same(loaded, record.sample())
    loaded["corner"].zero_()
    assert loaded["column"].tolist() == [0, 0, 21, 31]
    assert storage_id(loaded["meta"][0]) == storage_id(loaded["meta"][1])


@each_version
def test_other_containers(folder):
    for name in ("libtorch.pt", "shards", "dcp"):
        assert_same(dict(sorted(tk.load(folder / name).items())), record.weights())
    assert_same(pickle.loads((folder / "packed.pickle").read_bytes()), record.weights())


@each_version
def test_training_state(folder, tmp_path):
    want = {name: obj.state_dict() for name, obj in record.trained().items()}
    objects = record.training()
    tk.restore_optimizer(objects["optimizer"], tk.load(folder / "optimizer.pt"), objects["model"])
    assert_same(objects["optimizer"].state_dict()["state"], want["optimizer"]["state"])

    objects, run = record.training(), shutil.copytree(folder / "run", tmp_path / "run")
    restored = tk.Checkpointer(run, keep_best=1, metric="loss").restore("best", **objects)
    assert (restored.step, restored.metrics, restored.values) == (7, {"loss": 0.25}, {"epoch": 3})
    assert_same(objects["model"].state_dict(), want["model"])
    assert_same(objects["optimizer"].state_dict()["state"], want["optimizer"]["state"])


@since_0_2
@pytest.mark.parametrize("load", [tk.load, torch.load])
def test_array_records_and_created_files(folder, load):
    assert_same(load(folder / "records.pt", weights_only=load is tk.load)["array"], record.large())
    assert_same(dict(sorted(load(folder / "created.pt").items())), record.weights())


@since_0_2
def test_chunk_sums_still_check_a_slice(folder):
    data = bytearray((folder / "records.pt").read_bytes())
    data[data.index(record.large()[:256].tobytes()) + 299_000] ^= 1
    with tk.open(io.BytesIO(data)) as checkpoint:
        assert_same(checkpoint.tensors["array"][:10].numpy(), record.large()[:10])
        with pytest.raises(tk.CorruptError):
            checkpoint.tensors["array"][-10:].numpy()


@since_0_2
@pytest.mark.parametrize("name", ["rolled-back", "rolled-back.tka"])
def test_a_rollback_and_a_frozen_base(folder, name):
    checkpointer, objects = tk.Checkpointer(folder / name, trainable_only=True), record.adapted()
    listed = {each.step: each.abandoned for each in checkpointer.list()}
    assert listed == {1: False, 2: False, 3: True}
    objects["model"][1].weight.data.zero_()
    assert_same(checkpointer.restore(**objects).values, {"count": np.int32(2)})
    assert torch.equal(objects["model"][1].weight, torch.eye(2))
    objects["model"][0].weight.zero_()
    with pytest.raises(tk.MismatchError):
        checkpointer.restore(**objects)


@since_0_3
def test_a_delta(folder, tmp_path):
    torch.save(record.base(), tmp_path / "base.pt")
    tk.apply(tmp_path / "base.pt", folder / "delta.pt", tmp_path / "tuned.pt")
    assert_same(torch.load(tmp_path / "tuned.pt"), record.tuned())


@since_0_3
def test_a_manifest_still_finds_a_changed_weight(folder, tmp_path):
    run = shutil.copytree(folder / "attached", tmp_path / "run")
    assert [step.status for step in tk.steps(run, verify=True)] == ["sound"]
    weights = run / "checkpoint-5" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert [step.status for step in tk.steps(run, verify=True)] == ["damaged"]


@since_0_3
def test_an_archive_still_heals(folder, tmp_path):
    data = bytearray((folder / "rolled-back.tka").read_bytes())
    data[len(data) // 3] ^= 1
    (tmp_path / "run.tka").write_bytes(data)
    assert tk.verify(tmp_path / "run.tka").problems
    tk.extract(tmp_path / "run.tka", tmp_path / "run")
    for file in (folder / "rolled-back").glob("*.pt"):
        assert (tmp_path / "run" / file.name).read_bytes() == file.read_bytes()


@since_0_3
def test_a_step_without_its_optimizer_state(folder, tmp_path):
    run, objects = shutil.copytree(folder / "pruned", tmp_path / "run"), record.training()
    assert [step.resumable for step in tk.steps(run)] == [False, True]
    with pytest.warns(tk.TensorkeepWarning, match="dropped to free disk"):
        tk.Checkpointer(run).restore(1, **objects)
    assert_same(objects["model"].state_dict(), record.trained()["model"].state_dict())
