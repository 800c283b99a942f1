"""Says what a file is when it is not a checkpoint, and what to do about it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from itertools import count, filterfalse

from zlib_ng import zlib_ng

from tensorkeep.errors import CorruptError, FormatError, TensorkeepError, TruncatedError, listing
from tensorkeep.files import places
from tensorkeep.files.sources import Source
from tensorkeep.formats.document import ReadOptions
from tensorkeep.formats.zip.directory import ZipListing

_FETCH = "Fetch the file from its direct link, with any login that it needs"
_UNPACK = "Unpack it, and open the checkpoint in it"
_TENSORFLOW = "Read it with tf.train.load_checkpoint, or tf.saved_model.load for a SavedModel"
_TABLE_END = (0xDB4775248B80FB57).to_bytes(8, "little")
_TENSORFLOW_NAME = re.compile(r".+\.data-\d{5}-of-\d{5}|.+\.ckpt(-\d+)?\.meta|saved_model\.pb")
_VERSION_RECORDS = {"version", ".data/version"}
# torch writes these on closing a file, even after an error.
_CLOSING_RECORDS = _VERSION_RECORDS | {
    *("byteorder", ".data/serialization_id", ".format_version", ".storage_alignment")
}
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
    (rb'model_checkpoint_path: "', "TensorFlow's list of its saved steps", _TENSORFLOW),
    (rb"\x12\x01\0{14}", "an MXNet file of parameters", "Read it with mxnet.nd.load"),
    (
        rb"([\x81-\x8f]|\xde..)[\xa3-\xbf][A-Za-z_]{3}",
        "a msgpack file, as Flax writes",
        "Read it with flax.serialization.msgpack_restore",
    ),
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
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_LZMA = b"\x5d\0\0"
_BEFORE_2016 = b"ZF0x"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_MOST_MEMORY = 200 << 20


def other_file(head: bytes, source: Source) -> TensorkeepError:
    """The error for a file that no format claims."""
    # TensorFlow's data has no mark, and its index has one only at the end.
    is_table = source.peek(max(source.size - len(_TABLE_END), 0), len(_TABLE_END)) == _TABLE_END
    if is_table or _TENSORFLOW_NAME.fullmatch(places.base_name(source.name)):
        return not_a_checkpoint("a file of a TensorFlow model", _TENSORFLOW)
    return by_signature(head) or unknown_file(head)


def by_signature(head: bytes) -> TensorkeepError | None:
    """The error for a file that says what it is."""
    for start, what, advice in _SIGNATURES:
        if re.match(start, head, re.DOTALL):
            return not_a_checkpoint(what, advice)
    if any(len(head) < len(mark) and mark.startswith(head) for mark in _MARKS):
        return TruncatedError(f"the file is truncated: it is only {head!r}", "Fetch it again")
    if len(head) >= 32 and not any(head):
        return CorruptError(
            "it begins with nothing but zeros, as a file does whose download or write never "
            "finished",
            "Fetch it again",
        )
    return _compressed_joblib(head)


def unknown_file(head: bytes) -> FormatError:
    """The error for a file that does not say what it is."""
    wide = head.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = head.decode("utf-16" if wide else "utf-8-sig", "replace").strip()
    if not (wide or _TEXT.fullmatch(head)) or text.count("\ufffd") > len(text) // 8 + 1:
        return FormatError(
            f"it is not a checkpoint: it begins with {head[:16]!r}", "Check the path"
        )
    kind = "JSON" if re.match(r'\{\s*["}]|\[\s*[\[{"\d]', text) else "text"
    return not_a_checkpoint(
        f"a {kind} file that begins with {text[:60]!r}",
        "Check the path, or the download that made it",
    )


def read_listing(listed: ZipListing, options: ReadOptions) -> None:
    """Raise for a zip file without a checkpoint's pickle, unless it is a mere archive."""
    if "model.weights.h5" in listed.names:
        raise not_a_checkpoint("a Keras model", "Read it with keras.saving.load_model")
    below_root = {name.partition("/")[2] for name in listed.names if not name.endswith("/")}
    if below_root & _VERSION_RECORDS and below_root <= _CLOSING_RECORDS:
        raise CorruptError(
            "it is what torch.save leaves when it fails before it has written any of the object, "
            "as it does if something cannot be pickled",
            "Nothing can be recovered from it. Look for the error where it was saved, and save "
            "again",
        )
    if "version" in below_root and below_root & {"data/0", "byteorder"}:
        raise CorruptError("the zip lacks its record 'data.pkl'", "Fetch the file again")


def several_sets(folder: str, patterns: list[str]) -> FormatError:
    return FormatError(
        f"it holds the files of several checkpoints, such as {listing(patterns)}",
        f"Name one in quotes, as in {places.child(folder, patterns[0])!r}",
    )


def is_named_as_checkpoint(path: str) -> bool:
    """Whether people keep nothing else under such a name, so that other content is a fault."""
    *folders, name = path.split("/")
    is_python_path_file = folders[-1:] in (["site-packages"], ["dist-packages"])
    return bool(_SURE_NAME.fullmatch(name)) and not is_python_path_file


def likely_checkpoints(names: Iterable[str]) -> list[str]:
    """Those of a folder's files and folders that are named as checkpoints usually are."""
    return [name for name in names if _CHECKPOINT_NAME.search(name) and name[0] != "."]


def other_folder(path: str, names: list[str]) -> FormatError:
    if "data.pkl" in names and os.path.isdir(path):
        folder = os.path.abspath(path)
        new = (f"{folder}-{number}.pt" for number in count(1))  # the command would overwrite
        arguments = shlex.join([next(filterfalse(os.path.lexists, new)), folder])
        return FormatError(
            "it is a folder that holds an unpacked checkpoint",
            f"Pack it again with `python -m zipfile -c {arguments}`",
        )
    likely = likely_checkpoints(n for n in names if not n.endswith((".index", ".meta")))
    if not likely and any(map(_TENSORFLOW_NAME.fullmatch, names)):
        return not_a_checkpoint("the folder of a TensorFlow model", _TENSORFLOW)
    if not likely and {"_CHECKPOINT_METADATA", "manifest.ocdbt"}.intersection(names):
        return not_a_checkpoint("the folder of a JAX model", "Read it with orbax.checkpoint")
    if likely:
        return not_a_checkpoint("a folder", f"Name a file in it: {listing(likely)}")
    what = f"a folder of {listing(names, 4)}" if names else "an empty folder"
    return not_a_checkpoint(what, "Name a file, or a folder of shards with their index")


def not_a_checkpoint(what: str, advice: str) -> FormatError:
    return FormatError(f"it is {what}, not a checkpoint", advice)


def joblib_file(what: str = "a joblib file") -> FormatError:
    """joblib writes pickles with raw arrays in between."""
    return not_a_checkpoint(what, "If you trust it, use joblib.load")


def _compressed_joblib(head: bytes) -> FormatError | None:
    """For the compressions that only joblib uses. Inside the others it is met as a pickle."""
    if head.startswith(_BEFORE_2016) or (_ZLIB.match(head) and _PICKLE.match(_inflated(head))):
        return joblib_file("a joblib file, compressed with zlib")
    if head.startswith(_LZMA) and _PICKLE.match(_unpacked(head)):
        return joblib_file("a joblib file, compressed with lzma")
    return None


def _inflated(head: bytes) -> bytes:
    with suppress(zlib_ng.error):  # type: ignore[arg-type]
        return zlib_ng.decompressobj().decompress(head, 2)
    return b""


def _unpacked(head: bytes) -> bytes:
    with suppress(Exception):  # Python can be built without lzma, and so without its error
        lzma = import_module("lzma")
        return bytes(lzma.LZMADecompressor(lzma.FORMAT_ALONE, _MOST_MEMORY).decompress(head, 2))
    return b""
