import io
import json
import os
from collections import OrderedDict

import pytest
import torch
from safetensors.torch import save_file

import tensorkeep as tk
from tensorkeep.formats.opening import open_document
from tests.support import assert_same, needs_posix

STATE = {"z.weight": torch.arange(6.0).reshape(2, 3), "a.bias": torch.ones(2), "m": torch.tensor(3)}
INDEX = "model.safetensors.index.json"
FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
HOMES = {"z.weight": FIRST, "a.bias": SECOND, "m": FIRST}


def write_index(path, homes):
    path.write_text(json.dumps({"metadata": {"total_size": 40}, "weight_map": homes}))


def write_shards(folder, homes, index, save):
    for name in set(homes.values()):
        save({key: STATE[key] for key in homes if homes[key] == name}, folder / name)
    write_index(folder / index, homes)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    write_shards(folder, HOMES, INDEX, lambda *given: save_file(*given, {"format": "pt"}))
    (folder / "config.json").write_text("{}")
    torch.save({"lr": 1}, folder / "training_args.bin")
    return folder


def test_the_folder_or_its_index_opens(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for place in (folder, folder / INDEX, INDEX, "."):
        assert_same(tk.load(place), STATE)
    with open_document(folder) as document:
        assert (document.format.name, document.name) == ("safetensors", str(folder))
        assert document.metadata == {"format": "pt"}
        assert document.file_bytes == sum(path.stat().st_size for path in folder.glob("model*"))
        assert document.file_bytes - document.structure_bytes == 40
    assert all(source.closed for source in document.sources)


def test_bin_shards_keep_the_versions_of_their_modules(tmp_path):
    def save(tensors, path):
        state = OrderedDict(tensors)
        state._metadata = OrderedDict((key, {"version": 2}) for key in tensors)
        torch.save(state, path)

    homes = {key: "pytorch_" + name.replace("safetensors", "bin") for key, name in HOMES.items()}
    write_shards(tmp_path, homes, "pytorch_model.bin.index.json", save)
    loaded = tk.load(tmp_path, weights_only=True)
    assert_same(dict(loaded), STATE)
    assert dict(loaded._metadata) == {key: {"version": 2} for key in STATE}
    with open_document(tmp_path) as document:
        assert (document.format.name, document.checksummed) == ("zip", True)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors"],
        ["pytorch_model.bin", "training_args.bin"],
        ["model.safetensors", "pytorch_model.bin", "other.safetensors"],
        ["diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.fp16.safetensors"],
        ["mine.safetensors", "._mine.safetensors"],
    ],
)
def test_a_folder_without_an_index_opens_its_model(tmp_path, names):
    for rank, name in enumerate(names):
        save = torch.save if name.endswith(".bin") else save_file
        save({"rank": torch.tensor(rank)}, tmp_path / name)
    assert tk.load(tmp_path)["rank"] == 0


def test_an_index_of_the_one_file_beside_it(tmp_path):
    write_shards(tmp_path, dict.fromkeys(STATE, "model.safetensors"), INDEX, save_file)
    assert_same(tk.load(tmp_path), STATE)


def test_an_ambiguous_folder_says_what_to_pass(folder):
    save_file(STATE, folder / "adapter_model.safetensors")
    with pytest.raises(tk.FormatError, match=f"model.safetensors', '{INDEX}'. Pass the path"):
        tk.open(folder)


def test_shards_without_their_index(folder):
    pytest.importorskip("tensorkeep.sharded", reason="they could be the files of ranks")
    (folder / INDEX).unlink()
    with pytest.raises(tk.CorruptError, match="but not their index"):
        tk.open(folder)


@needs_posix
def test_the_symlinks_of_a_hugging_face_cache(folder, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder / f"blob{number}")
        (snapshot / path.name).symlink_to(f"../../model/blob{number}")
    assert_same(tk.load(snapshot), STATE)
    assert_same(tk.load(snapshot / INDEX), STATE)


def test_names_cannot_leave_the_folder(folder, tmp_path):
    save_file(STATE, outside := tmp_path / "outside")
    for name in ("../outside", "a/../../outside", "..\\outside", str(outside)):
        write_index(folder / INDEX, {"m": name})
        with pytest.raises(tk.UnsafeError, match="outside its folder"):
            tk.open(folder)


def test_nothing_in_a_shard_is_dropped(folder):
    stale = {"a.bias": STATE["a.bias"], "m": torch.tensor(4), "unlisted": torch.tensor(5)}
    save_file(stale, folder / SECOND, {"format": "np"})
    with tk.open(folder) as checkpoint:
        scalars = {name: t.numpy().item() for name, t in checkpoint.tensors.items() if not t.shape}
        assert scalars == {"m": 3, f"m#{SECOND}": 4, "unlisted": 5}
        assert checkpoint.metadata == {"format": "pt", f"format#{SECOND}": "np"}


def test_two_spellings_of_a_name_are_one_shard(folder):
    write_index(folder / INDEX, {**HOMES, "m": f"./{FIRST}"})
    assert_same(tk.load(folder), STATE)


FAULTS = {
    "missing shard": (
        lambda f: (f / SECOND).unlink(),
        f"'{SECOND}', which holds 'a.bias', is miss",
    ),
    "missing key": (
        lambda f: save_file({}, f / SECOND),
        f"promises 'a.bias' in the shard '{SECOND}",
    ),
    "cut shard": (lambda f: os.truncate(f / SECOND, 20), f"{SECOND}: the file is truncated"),
    "no mapping": (lambda f: torch.save([1], f / SECOND), f"{SECOND}: .*no mapping"),
    "cut index": (lambda f: os.truncate(f / INDEX, 60), f"{INDEX}: its index is damaged"),
    "no map": (lambda f: write_index(f / INDEX, {"m": 1}), "weight_map does not map"),
    "loop": (lambda f: write_index(f / INDEX, {"m": INDEX}), "itself an index"),
    "folder": (lambda f: write_index(f / INDEX, {"m": ""}), "is missing"),
    "long name": (lambda f: write_index(f / INDEX, {"m": "x" * 9999}), "is missing"),
}


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="descriptors cannot be listed")
@pytest.mark.parametrize(("fault", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_named_and_leave_nothing_open(folder, fault, message):
    fault(folder)
    before = len(os.listdir("/dev/fd"))
    with pytest.raises(tk.CorruptError, match=message) as caught:
        tk.open(folder)
    assert len(os.listdir("/dev/fd")) <= before, caught  # whose traceback keeps the sources alive


def test_an_index_in_a_stream_has_no_folder(folder):
    with pytest.raises(tk.FormatError, match="Pass the path"):
        tk.open(io.BytesIO((folder / INDEX).read_bytes()))
