"""The torch adapter, and the table of our dtypes and torch's."""

from __future__ import annotations

import torch

from tensorkeep.core.tensors.dtypes import DTYPES, DType
from tensorkeep.errors import FormatError
from tensorkeep.frameworks import require_supported_torch

require_supported_torch()


_TO_TORCH = {dtype: getattr(torch, name) for name, dtype in DTYPES.items() if hasattr(torch, name)}
FROM_TORCH: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in _TO_TORCH.items()}


def to_torch(dtype: DType) -> torch.dtype:
    try:
        return _TO_TORCH[dtype]  # type: ignore[no-any-return]
    except KeyError:
        raise FormatError(f"torch {torch.__version__} has no {dtype}", "Upgrade it") from None
