"""`inspect --stats`: each tensor's statistics, and which of them look wrong."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from tensorkeep.core.progress import Progress
from tensorkeep.core.report import Line, count_text, headed_table, number_text
from tensorkeep.core.roles.classify import classify
from tensorkeep.core.tensors.views import AnyTensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.tools.describe import shortened
from tensorkeep.tools.inspect.tensors import TensorInfo
from tensorkeep.tools.statistics import measure
from tensorkeep.values.statistics import Statistics
from tensorkeep.values.stream import all_values

_OUTLIER = 100  # times the size of comparable weights
_LARGEST_FLOAT16 = 65504
_MOST_ROWS = 200
_HEADER = ("tensor", "", "min", "max", "mean", "std", "norm", "")


@dataclass(frozen=True)
class MeasuredTensor(TensorInfo):
    """The first five are of its finite values, and None if it has none."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    norm: float | None = None
    nans: int | None = None  # None if it has no values to read, as a meta tensor has not
    infs: int | None = None
    suspicious: str | None = None  # why, if it is


def measured(
    tree: Node, listed: Sequence[tuple[TensorInfo, AnyTensor]], progress: Progress
) -> list[TensorInfo]:
    found = measure((tensor for _, tensor in listed), progress)
    weight_paths = {used.visit.path for used in classify(tree) if used.use == "weight"}
    weights = {
        info.path: (tensor, found[tensor])
        for info, tensor in listed
        if info.path in weight_paths and tensor.dtype.kind == "float" and tensor in found
    }
    doubts = dict(_doubts(weights))
    return [
        _with_statistics(info, tensor, found.get(tensor), doubts.get(info.path))
        for info, tensor in listed
    ]


def statistics_lines(tensors: Sequence[TensorInfo], *, fold: bool) -> Iterator[str | Line]:
    """Suspicious tensors come first, so that abridging never hides them."""
    rows = [tensor for tensor in tensors if isinstance(tensor, MeasuredTensor)]
    marked = sum(bool(tensor.suspicious) for tensor in rows)
    rows.sort(key=lambda tensor: not tensor.suspicious)
    most = _MOST_ROWS if fold else len(rows)
    yield from headed_table(_HEADER, list(map(_row, rows)), "<<>>>>><", most, marked)
    read = count_text(sum(tensor.nans is not None for tensor in rows), "tensor")
    yield ""
    if marked:
        yield Line(f"Suspicious: {marked:,} of {read}.", "bad")
    else:
        yield Line(f"Nothing looks wrong in {read}.", "good")


def _doubts(weights: Mapping[str, tuple[AnyTensor, Statistics]]) -> Iterator[tuple[str, str]]:
    """A matrix is compared with all matrices, and a vector with its like in the other layers."""
    peers: dict[str | None, dict[str, float]] = defaultdict(dict)
    for path, (tensor, found) in weights.items():
        is_matrix = len(tensor.shape) > 1
        if max(-found.min, found.max) > _LARGEST_FLOAT16 and tensor.shape:
            yield path, "too large for float16"
        if found.rms:
            peers[None if is_matrix else re.sub(r"\d+", "0", path)][path] = found.rms
        elif is_matrix and found.finite:
            yield path, "all zeros"
    matrices = median_low(peers[None].values()) if peers.get(None) else 0
    for sizes in peers.values():
        usual = max(median_low(sizes.values()), matrices)  # or a bias near zero would set the scale
        for path, size in sizes.items():
            if size > _OUTLIER * usual:
                yield path, f"{number_text(size / usual)} times as large as similar weights"


def _with_statistics(
    info: TensorInfo, tensor: AnyTensor, found: Statistics | None, doubt: str | None
) -> MeasuredTensor:
    facts = vars(info).copy()
    if found is None:
        return MeasuredTensor(**facts)
    if found.finite:
        facts |= {name: getattr(found, name) for name in ("min", "max", "mean", "std", "norm")}
    if not tensor.shape and tensor.layout in ("strided", "quantized"):
        facts["value"] = all_values(next(tensor.views())).item()
    doubt = found.non_finite_text or doubt
    return MeasuredTensor(**facts, nans=found.nans, infs=found.infs, suspicious=doubt)


def _row(tensor: MeasuredTensor) -> list[str]:
    kind = f"{tensor.dtype}{list(tensor.shape)}"
    numbers = [tensor.min, tensor.max, tensor.mean, tensor.std, tensor.norm]
    if tensor.value is not None:
        kind, numbers = f"{kind} = {tensor.value_text}", [None] * len(numbers)
    remark = f"tied to {shortened(tensor.tied_to)}" if tensor.tied_to is not None else ""
    remark = f"! {tensor.suspicious}" if tensor.suspicious else remark
    return [shortened(tensor.path, 200) or "(root)", kind, *map(number_text, numbers), remark]
