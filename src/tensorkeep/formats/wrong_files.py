"""Says what a file is when it is not a checkpoint, and what to do about it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from tensorkeep.errors import CorruptError, FormatError, TensorkeepError, TruncatedError, listing
from tensorkeep.files import places
from tensorkeep.formats import joblib
from tensorkeep.interop.archives.base import Archive

_FETCH = "Fetch the file from its direct link, with any login that it needs"
_UNPACK = "Unpack it, and open the checkpoint in it"
_BOM = rb"(?:\xef\xbb\xbf)?\s*"
_SIGNATURES = [
    (_BOM + rb"version https://(git-lfs|hawser)", "a Git LFS pointer", "Run `git lfs pull`"),
    (rb"[./]*(git/)?annex/objects/", "a git-annex pointer", "Run `git annex get`"),
    (rb"(md5: \w+\s+)?outs:\s+- ", "a DVC pointer", "Run `dvc pull`"),
    (_BOM + rb"(?i:(<[?!].*)?<(!doctype html|html|head|body))", "an HTML page", _FETCH),
    (_BOM + rb"<(\?xml|Error>)", "an XML document, such as a server's error", _FETCH),
    (rb"GGUF", "a GGUF model", "Read it with the gguf package or llama.cpp"),
    (rb"lmgg|fmgg|tjgg", "a GGML model", "Read it with the program that it was made for"),
    (rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x3a\x42]", "an ONNX model", "Read it with onnx.load"),
    (rb"\x89HDF\r\n", "an HDF5 file", "Read it with h5py, or with Keras if it is a model"),
    (rb"MATLAB \d", "a MATLAB file", "Read it with scipy.io.loadmat or h5py"),
    (rb"....TFL3", "a TensorFlow Lite model", "Read it with LiteRT"),
    (rb"....ET\d\d", "an ExecuTorch program", "Open the checkpoint that it was exported from"),
    (
        rb"....PTMF",
        "a mobile model in flatbuffer form",
        "If you trust it, load it with torch.jit.load and save it with torch.jit.save",
    ),
    (rb"\x28\xb5\x2f\xfd", "a Zstandard file", "Decompress it with `zstd -d`"),
    (rb"\x04\x22\x4d\x18", "an LZ4 file", "Decompress it with `lz4 -d`, or read it with joblib"),
    (rb"7z\xbc\xaf\x27\x1c", "a 7-Zip archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"PK\x05\x06", "an empty zip file", "Check what wrote it"),
    (rb"%PDF-", "a PDF document", "Check the path"),
    (rb"\x89PNG\r\n|\xff\xd8\xff[\xdb-\xee]|GIF8[79]a", "an image", "Check the path"),
]
_MARKS = (b"PK\x03\x04", b"\x80\x02", b"\x1f\x8b\x08", b"BZh1", b"\xfd7zXZ\0", b"././@PaxHeader\0")
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1a\x1c-\x1f]*")
_CHECKPOINT_NAME = re.compile(
    r"\.(pt|pth|ptl|bin|ckpt|th|t7|pkl|safetensors|tar)(\.\w+)?$|(checkpoint|step|epoch)[-_]?\d+$"
)
# macOS keeps a file's attributes beside it, under its name with "._" in front.
_SURE_NAME = re.compile(
    r"(?!\._)(.+\.(pt|pth|ptl|ckpt|t7|safetensors|nemo|tka|pth\.tar)"
    r"|(\w*pytorch_model|adapter_model|optimizer|scheduler)[\w.-]*\.bin|.+\.(safetensors|bin)\.index\.json)"
)


def by_signature(head: bytes) -> TensorkeepError | None:
    """The error for a file that says what it is."""
    for start, what, advice in _SIGNATURES:
        if re.match(start, head, re.DOTALL):
            return _not_a_checkpoint(what, advice)
    if any(len(head) < len(mark) and mark.startswith(head) for mark in _MARKS):
        return TruncatedError(f"the file is truncated: it is only {head!r}", "Fetch it again")
    if len(head) >= 32 and not any(head):
        return CorruptError(
            "it begins with nothing but zeros, as a file does whose download or write never "
            "finished",
            "Fetch it again",
        )
    return joblib.compressed_refusal(head)


def unknown_file(head: bytes) -> FormatError:
    """The error for a file that no format claims."""
    wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = head.decode("utf-16" if wide else "utf-8-sig", "replace").strip()
    if not (wide or _TEXT.fullmatch(head)) or text.count("\ufffd") > len(text) // 8 + 1:
        return FormatError(
            f"it is not a checkpoint: it begins with {head[:16]!r}", "Check the path"
        )
    kind = "JSON" if re.match(r'\{\s*["}]|\[\s*[\[{"\d]', text) else "text"
    return _not_a_checkpoint(
        f"a {kind} file that begins with {text[:60]!r}",
        "Check the path, or the download that made it",
    )


def other_zip(names: list[str]) -> TensorkeepError | None:
    """The error for a zip file without a checkpoint's pickle, unless it is a mere archive."""
    below_root = {name.partition("/")[2] for name in names}
    if "model.weights.h5" in names:
        return _not_a_checkpoint("a Keras model", "Read it with keras.saving.load_model")
    if "version" in below_root and below_root & {"data/0", "byteorder"}:
        return CorruptError("the zip lacks its record 'data.pkl'", "Fetch the file again")
    return None


def several_checkpoints(archive: str, paths: list[str]) -> FormatError:
    example = places.child(archive, paths[0].lstrip("/"))
    return FormatError(
        f"it is an archive of {len(paths):,} checkpoints: {listing(paths)}",
        f"Name one, as in {example!r}, or see them all with `tensorkeep explain`",
    )


def several_sets(folder: str, patterns: list[str]) -> FormatError:
    return FormatError(
        f"it holds the files of several checkpoints, such as {listing(patterns)}",
        f"Name one in quotes, as in {places.child(folder, patterns[0])!r}",
    )


def no_checkpoint(archive: Archive) -> FormatError:
    what = f"an archive of {listing(archive.members, 4) or 'nothing'}"
    return _not_a_checkpoint(what, "None of the files in it is one")


def is_named_as_checkpoint(path: str) -> bool:
    """Whether people keep nothing else under such a name, so that other content is a fault."""
    *folders, name = path.split("/")
    is_python_path_file = folders[-1:] in (["site-packages"], ["dist-packages"])
    return bool(_SURE_NAME.fullmatch(name)) and not is_python_path_file


def likely_checkpoints(names: Iterable[str]) -> list[str]:
    """Those of a folder's files and folders that are named as checkpoints usually are."""
    return [name for name in names if _CHECKPOINT_NAME.search(name) and name[0] != "."]


def other_folder(path: str, names: list[str]) -> FormatError:
    if "data.pkl" in names:
        return FormatError(
            "it is a folder that holds an unpacked checkpoint",
            f"Pack it again with `python -m zipfile -c model.pt {shlex.quote(path)}`",
        )
    if likely := likely_checkpoints(names):
        return _not_a_checkpoint("a folder", f"Name a file in it: {listing(likely)}")
    what = f"a folder of {listing(names, 4)}" if names else "an empty folder"
    return _not_a_checkpoint(what, "Name a file, or a folder of shards with their index")


def _not_a_checkpoint(what: str, advice: str) -> FormatError:
    return FormatError(f"it is {what}, not a checkpoint", advice)
