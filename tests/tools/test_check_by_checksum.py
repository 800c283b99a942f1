"""A rewritten file is checked without reading its source again, where it is a plain copy."""

from collections import Counter
from pathlib import Path

import pytest
import torch

import tensorkeep as tk
from tensorkeep.core import compaction
from tensorkeep.core.tensors.storage import GatheredStorage
from tensorkeep.files import system
from tensorkeep.files.sources import FileSource

WEIGHT = torch.arange(1 << 20, dtype=torch.float32)
REWRITES = [(tk.shrink, "new.pt"), (tk.convert, "new.safetensors")]


@pytest.fixture
def source(tmp_path):
    torch.save({"a": WEIGHT, "b": -WEIGHT}, tmp_path / "old.pt")
    return tmp_path / "old.pt"


@pytest.mark.parametrize(("rewrite", "name"), REWRITES)
def test_each_file_is_read_once(source, monkeypatch, rewrite, name):
    read, counts = FileSource.read_into, Counter()

    def counting(self, offset, out):
        counts[Path(self.path).name == source.name, offset] += len(out)
        read(self, offset, out)

    monkeypatch.setattr(FileSource, "read_into", counting)
    rewrite(source, source.with_name(name))
    for side in (True, False):
        total = sum(count for (is_source, _), count in counts.items() if is_source == side)
        assert 1 <= total / (2 * WEIGHT.nbytes) < 1.05


@pytest.mark.parametrize(("rewrite", "name"), REWRITES)
def test_a_byte_that_changes_on_its_way_to_the_disk_is_found(source, monkeypatch, rewrite, name):
    write, value = system.write, WEIGHT[777_777:777_779].numpy().tobytes()
    monkeypatch.setattr(system, "write", lambda fd, d: write(fd, bytes(d).replace(value, bytes(8))))
    with pytest.raises(tk.UnsavableError, match="does not read back"):
        rewrite(source, source.with_name(name))
    assert not source.with_name(name).exists()


def test_a_fault_in_compaction_is_found(source, monkeypatch):
    torch.save({"half": WEIGHT[: 1 << 19]}, source)

    def shifted(parent, boxes, positions):
        return GatheredStorage(parent, [box._replace(start=4) for box in boxes], positions)

    monkeypatch.setattr(compaction, "GatheredStorage", shifted)
    with pytest.raises(tk.UnsavableError, match="does not read back"):
        tk.shrink(source, source.with_name("new.pt"))
