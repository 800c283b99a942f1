"""One small checkpoint in every format. Each holds `weights()`, and none is written by us.

`FIXTURES[name](folder)` writes into the folder and returns the file or folder to open. The part
of a name before any dash is the format that it should be detected as.
"""

import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import tarfile
import warnings
import zipfile
from functools import cache

import numpy as np
import safetensors.torch
import torch
import torch.package

import tensorkeep as tk
from tests.formats import piece_files
from tests.support import stock_dumps

MAGIC = 0x1950A86A20F9469CFC6C


def weights():
    return {
        "steps": torch.tensor([7, -(2**40)]),
        "linear.weight": torch.arange(6.0).reshape(2, 3) + 0.25,
        "linear.bias": torch.tensor([-1.5, 1e-3]),
    }


def legacy(obj, **options):
    return stock_dumps(obj, _use_new_zipfile_serialization=False, **options)


def records_of(data):
    """The records of a zip file, without the root folder in their names."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(records, *, root="archive/", method=zipfile.ZIP_STORED, zip64=False, comment=b""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.comment = comment
        for name, data in records.items():
            entry = zipfile.ZipInfo(root + name)
            entry.compress_type = method
            with archive.open(entry, "w", force_zip64=zip64) as record:
                record.write(data)
    return buffer.getvalue()


def big_endian(tensors):
    swapped = {name: torch.from_numpy(value.numpy().byteswap()) for name, value in tensors.items()}
    return zipped(records_of(stock_dumps(swapped)) | {"byteorder": b"big"})


def without_checksums(obj):
    torch.serialization.set_crc32_options(False)
    try:
        return stock_dumps(obj)
    finally:
        torch.serialization.set_crc32_options(True)


def tarred(members, form=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mtime = (
                len(data),
                0.5,
            )  # brings a pax header, as torch's had
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


def pickled(obj, persistent_id):
    buffer = io.BytesIO()
    pickler = type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(persistent_id)})
    pickler(buffer, 2).dump(obj)
    return buffer.getvalue()


def tar_members(tensors):
    """As torch 0.1.9 wrote a dict of tensors."""
    described = stored = pickle.dumps(len(tensors), 2)
    keys = {id(tensor): key for key, tensor in enumerate(tensors.values())}
    for key, tensor in enumerate(tensors.values()):
        kind = tensor.type().removeprefix("torch.").removesuffix("Tensor")
        stored += pickle.dumps((100 + key, "cpu", getattr(torch, f"{kind}Storage")), 2)
        stored += struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()
        described += pickle.dumps((key, 100 + key, getattr(torch, f"{kind}Tensor")), 2)
        numbers = (tensor.ndim, *tensor.shape, *tensor.stride(), 0)
        described += struct.pack(f"<{len(numbers)}q", *numbers)
    return {
        "sys_info": pickle.dumps({"protocol_version": 1000, "little_endian": True}, 2),
        "pickle": pickled(tensors, lambda obj: str(keys[id(obj)]) if id(obj) in keys else None),
        "tensors": described,
        "storages": stored + pickle.dumps([], 2),
    }


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(2, dtype=torch.int64))
        self.linear = torch.nn.Linear(3, 2)
        self.load_state_dict(weights())

    def forward(self, x):
        return self.linear(x) + self.steps


def scripted(make, *, mobile=False):
    """The archive of the script module that `make` returns."""
    with warnings.catch_warnings(record=True):  # TorchScript is deprecated, but its files remain
        warnings.simplefilter("ignore")
        if mobile:
            return make()._save_to_buffer_for_lite_interpreter()
        return make().save_to_buffer()


def model_json():
    """The description and other records of an archive as torch 1.1 wrote it."""
    tensors = list(weights().values())
    model = {
        "protoVersion": "2",
        "mainModule": {
            "name": "Net",
            "parameters": [{"isBuffer": True, "tensorId": "0", "name": "steps"}],
            "submodules": [
                {
                    "name": "linear",
                    "parameters": [
                        {"isBuffer": False, "tensorId": "1", "name": "weight"},
                        {"isBuffer": False, "tensorId": "2", "name": "bias"},
                    ],
                }
            ],
            "torchscriptArena": {"key": "code/Net.py"},
        },
        "tensors": [
            {
                "dims": [*map(str, tensor.shape)],
                "offset": "0",
                "strides": [*map(str, tensor.stride())],
                "requiresGrad": tensor.is_floating_point(),
                "dataType": "FLOAT" if tensor.is_floating_point() else "INT64",
                "data": {"key": f"tensors/{at}"},
                "device": "cpu",
            }
            for at, tensor in enumerate(tensors)
        ],
    }
    records = {f"tensors/{at}": tensor.numpy().tobytes() for at, tensor in enumerate(tensors)}
    return model, {"version": b"1\n", "code/Net.py": b"op_version_set = 0\n", **records}


def with_model_json(model, records):
    return zipped(records | {"model.json": json.dumps(model).encode()})


def t7(tensors):
    def counted(text):
        return struct.pack("<i", len(text)) + text.encode()

    data = struct.pack("<3i", 3, 1, len(tensors))
    for at, (name, tensor) in enumerate(tensors.items()):
        geometry = (*tensor.shape, *tensor.stride(), 1)
        data += struct.pack("<i", 2) + counted(name)
        data += struct.pack("<2i", 4, 2 + 2 * at) + counted("V 1") + counted(tensor.type())
        data += struct.pack(f"<i{len(geometry)}q", tensor.ndim, *geometry)
        data += struct.pack("<2i", 4, 3 + 2 * at) + counted("V 1")
        data += counted(tensor.type().replace("Tensor", "Storage"))
        data += struct.pack("<q", tensor.numel()) + tensor.numpy().tobytes()
    return data


def _file(make):
    content = cache(make)

    def write(folder):
        path = folder / "checkpoint"
        path.write_bytes(content())
        return path

    return write


def _shards(name, dumps, *, by_index):
    def write(folder):
        stem, extension = name.split(".")
        homes = {
            key: f"{stem}-0000{1 + key.startswith('linear')}-of-00002.{extension}"
            for key in weights()
        }
        for shard in set(homes.values()):
            part = {key: value for key, value in weights().items() if homes[key] == shard}
            (folder / shard).write_bytes(dumps(part))
        index = folder / f"{name}.index.json"
        index.write_text(json.dumps({"metadata": {}, "weight_map": homes}))
        return index if by_index else folder

    return write


def _distributed(folder):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(record=True):  # that there is no process group
        warnings.simplefilter("ignore")
        dcp.save(weights(), checkpoint_id=folder)
    return folder


def npz(tensors, save=np.savez):
    buffer = io.BytesIO()
    save(buffer, **{name: tensor.numpy() for name, tensor in tensors.items()})
    return buffer.getvalue()


def exported(model, *inputs):
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore")
        torch.export.save(torch.export.export(model, inputs), buffer)
    return buffer.getvalue()


def packaged(objects):
    """`objects` by their package and resource names."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True), torch.package.PackageExporter(buffer) as exporter:
        warnings.simplefilter("ignore")
        exporter.extern("**")
        for (package, resource), obj in objects.items():
            exporter.save_pickle(package, resource, obj)
        exporter.save_binary("notes", "raw.bin", b"\x80\x03 is no pickle")
    return buffer.getvalue()


def _pieces(make):
    files = cache(make)
    return lambda folder: piece_files.written(folder, files())


def _stock_records():
    return records_of(stock_dumps(weights()))


def _packed(dumps):
    return {"config.yaml": b"size: 3\n", "weights.ckpt": dumps(weights())}


def _archived(folder):
    (run := folder / "run").mkdir()
    (run / "weights.ckpt").write_bytes(stock_dumps(weights()))
    tk.archive(run, folder / "run.tka", remove=True)
    run.rmdir()
    return folder / "run.tka"


FIXTURES = {
    "zip": _file(lambda: stock_dumps(weights())),
    "zip-deflated": _file(lambda: zipped(_stock_records(), method=zipfile.ZIP_DEFLATED)),
    "zip-reordered": _file(lambda: zipped(dict(reversed(_stock_records().items())), zip64=True)),
    "zip-big-endian": _file(lambda: big_endian(weights())),
    "zip-no-crc": _file(lambda: without_checksums(weights())),
    "zip-protocol-5": _file(lambda: stock_dumps(weights(), pickle_protocol=5)),
    "zip-gzip": _file(lambda: gzip.compress(stock_dumps(weights()), mtime=0)),
    "legacy": _file(lambda: legacy(weights())),
    "legacy-protocol-1": _file(lambda: legacy(weights(), pickle_protocol=1)),
    "legacy-bzip2": _file(lambda: bz2.compress(legacy(weights()))),
    "tar": _file(lambda: tarred(tar_members(weights()))),
    "pickle": _file(lambda: pickle.dumps(weights())),
    "pickle-protocol-0": _file(lambda: pickle.dumps(weights(), 0)),
    "torchscript": _file(lambda: scripted(lambda: torch.jit.script(Net()))),
    "torchscript-mobile": _file(lambda: scripted(lambda: torch.jit.script(Net()), mobile=True)),
    "torchscript-model-json": _file(lambda: with_model_json(*model_json())),
    "safetensors": _file(lambda: safetensors.torch.save(weights())),
    "safetensors-xz": _file(lambda: lzma.compress(safetensors.torch.save(weights()), preset=0)),
    "safetensors-shards": _shards("model.safetensors", safetensors.torch.save, by_index=False),
    "zip-shards": _shards("pytorch_model.bin", stock_dumps, by_index=True),
    "t7": _file(lambda: t7(weights())),
    "dcp": _distributed,
    "zero-stage-2": _pieces(lambda: piece_files.zero_files(weights(), 2)),
    "zero-stage-3": _pieces(lambda: piece_files.zero_files(weights(), 3)),
    "ranks": _pieces(lambda: piece_files.rank_files(piece_files.by_rows(weights()))),
    "safetensors-pieces": _pieces(lambda: piece_files.safetensors_files(weights())),
    "npz": _file(lambda: npz(weights())),
    "npz-deflated": _file(lambda: npz(weights(), np.savez_compressed)),
    "pickle-of-arrays": _file(lambda: pickle.dumps({k: v.numpy() for k, v in weights().items()})),
    "pt2": _file(lambda: exported(Net(), torch.ones(3))),
    "package": _file(lambda: packaged({("model", "weights.pkl"): weights()})),
    "zip-in-tka": _archived,
    "zip-in-zip": _file(lambda: zipped(_packed(stock_dumps))),
    "legacy-in-zip-deflated": _file(lambda: zipped(_packed(legacy), method=zipfile.ZIP_DEFLATED)),
    "safetensors-in-tar": _file(
        lambda: tarred(_packed(safetensors.torch.save))[: 9 * tarfile.BLOCKSIZE]
    ),
    "legacy-in-tar-gzip": _file(lambda: gzip.compress(tarred(_packed(legacy)), mtime=0)),
}
ARRAYS = {"npz", "npz-deflated", "pickle-of-arrays"}  # which load as numpy's
PIECES = ("zero-stage-2", "zero-stage-3", "ranks", "safetensors-pieces")
FOLDERS = {*PIECES, "safetensors-shards", "zip-shards", "dcp"}  # checkpoints of several files
CHECKSUMMED = {
    name
    for name in FIXTURES
    if name.startswith(("zip", "zero", "ranks", "torchscript", "npz", "pt2", "package"))
    and name != "zip-no-crc"
} | {"legacy-in-zip-deflated", "legacy-in-tar-gzip", "legacy-bzip2", "safetensors-xz", "dcp"}
