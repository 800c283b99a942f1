"""What is not a checkpoint is named for what it is."""

import gzip
import io
import os
import pickle
import shlex
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import tensorkeep as tk
from tests.formats.fixtures import FIXTURES, legacy, records_of, tarred, weights, zipped
from tests.support import assert_same, stock_dumps


def written_by(write):
    write(buffer := io.BytesIO(), np.ones(3))
    return buffer.getvalue()


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"
STOCK = stock_dumps(weights())
WRONG = {
    "Git LFS pointer.*git lfs pull": [LFS, b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n")],
    "git annex get": [b"/annex/objects/SHA256E-s12--00.pt\n", b"../.git/annex/objects/a/b"],
    "HTML page.*direct link": [
        b"\n\n<!DOCTYPE html>\n<html>",
        b"<!-- sign in -->\n<HTML>",
        gzip.compress(b"<html><body>404"),
    ],
    "XML": [b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>'],
    "file is empty": [b"", gzip.compress(b"")],
    "GGUF": [b"GGUF\3\0\0\0" + bytes(16)],
    "ONNX.*onnx.load": [b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", b"\x08\x0a\x3a\x7b\n"],
    "HDF5.*h5py": [b"\x89HDF\r\n\x1a\n" + bytes(64)],
    "TensorFlow.*load_checkpoint": [
        bytes([0, 0, 6, 8, 1]) + bytes(600) + bytes.fromhex("57fb808b247547db"),
        b'model_checkpoint_path: "model.ckpt-100"\n',
    ],
    "Flax": [b"\x81\xa6params\x82\xa7Dense_0"],
    "MXNet": [b"\x12\x01" + bytes(14) + b"\2" + bytes(7)],
    "zstd -d": [b"\x28\xb5\x2f\xfd\4\x58"],
    "flatbuffer.*torch.jit.load": [b",\0\0\0PTMF" + bytes(16)],
    "joblib.load": [b"\x80\x02cjoblib.numpy_pickle\nNumpyArrayWrapper\nq\0)\x81}b\0\0\x80?"],
    "open the whole checkpoint": [records_of(STOCK)["data.pkl"]],
    "archive of 'web/model.json'": [zipped({"model.json": b"{}"}, root="web/")],
    "empty zip": [zipped({})],
    "AOTInductor": [zipped({"archive_format": b"pt2", "data/aotinductor/model/a.so": b""})],
    "package archive without any pickled": [
        zipped({".data/extern_modules": b"", ".data/version": b"6"})
    ],
    "Keras": [zipped({"config.json": b"{}", "model.weights.h5": b""}, root="")],
    "archive of 'config.json', 'vocab.txt', not a checkpoint": [
        gzip.compress(tarred({"config.json": b"{}", "vocab.txt": b"cat"}))
    ],
    "JSON file.*hidden_size": [b'{\n  "hidden_size": 768\n}'],
    "text file.*Entry not found": [b"Entry not found", "Entry not found".encode("utf-16")],
    "text file": [b"(Very old notes)\n", b"cat\ndog\n", b"3\n1.5\n", b"epoch,loss\n", b"\n"],
    r"not a checkpoint: it begins with b'\\xde": [b"\xde\xad\xbe\xef\0\1" * 9],
}


@pytest.mark.parametrize(
    ("message", "content"),
    [(message, content) for message, contents in WRONG.items() for content in contents],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_file_is_named(message, content, tmp_path):
    (path := tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(tk.FormatError, match=message) as caught:
        tk.load(path)
    assert str(caught.value).startswith(f"{path}: ")


@pytest.mark.parametrize("size", [1, 2, 3, 4, 14, 15, 40, 300, -30, -1])
@pytest.mark.parametrize("data", [STOCK, legacy(weights()), gzip.compress(STOCK)], ids=len)
def test_a_truncated_file_is_damaged_and_not_wrong(data, size):
    with pytest.raises(tk.CorruptError, match="truncated"):
        tk.loads(data[:size])


@pytest.mark.parametrize("name", ["model.ckpt-5.data-00000-of-00002", "saved_model.pb"])
def test_tensorflow_is_named_by_a_file_or_its_folder(name, tmp_path):
    (tmp_path / name).write_bytes(b"\x08\x01\x12\x3f" * 20)
    (tmp_path / "model.ckpt-5.index").touch()
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(tk.FormatError, match="TensorFlow"):
            tk.load(path)


def test_what_a_failed_save_leaves_is_named():
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({"w": torch.ones(2), "hook": lambda: None}, failed := io.BytesIO())
    for data in (failed.getvalue(), zipped({"version": b"3\n"})):
        with pytest.raises(tk.CorruptError, match=r"torch\.save leaves when it fails") as caught:
            tk.loads(data)
        assert "Fetch" not in str(caught.value)


def test_a_file_of_zeros_is_damaged():
    with pytest.raises(tk.CorruptError, match="zeros"):
        tk.loads(bytes(4096))


def test_a_files_text_cannot_steer_the_terminal():
    with pytest.raises(tk.FormatError) as caught:
        tk.loads(b"\x1b[2Jhello")
    assert str(caught.value).isprintable()


def test_a_folder_lists_what_could_be_meant(tmp_path):
    with pytest.raises(tk.FormatError, match="an empty folder"):
        tk.load(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(tk.FormatError, match=r"a folder of 'notes\.txt'"):
        tk.load(tmp_path)
    for name in ("best.pth.tar", "last.ckpt"):
        (tmp_path / name).touch()
    with pytest.raises(tk.FormatError, match=r"in it: 'best\.pth\.tar', 'last\.ckpt'$"):
        tk.load(tmp_path)


@pytest.mark.skipif(os.name == "nt", reason="the command is quoted for a POSIX shell")
def test_the_command_for_an_unpacked_checkpoint_mends_it(tmp_path):
    zipfile.ZipFile(io.BytesIO(STOCK)).extractall(tmp_path / "it's here")
    with pytest.raises(tk.FormatError, match="unpacked checkpoint") as caught:
        tk.load(tmp_path / "it's here" / "archive")
    _, *arguments = shlex.split(str(caught.value).split("`")[1])
    subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
    assert_same(torch.load(arguments[-2]), weights())
    with pytest.raises(tk.FormatError) as caught:
        tk.load(tmp_path / "it's here" / "archive")
    assert not os.path.exists(shlex.split(str(caught.value).split("`")[1])[-2])


def test_the_index_of_a_distributed_checkpoint_stands_for_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES["dcp"](tmp_path))
    for path in (".metadata", tmp_path / ".metadata"):
        assert_same(tk.load(path), weights())
