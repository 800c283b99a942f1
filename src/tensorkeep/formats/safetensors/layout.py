"""What the reader and the writer agree on."""

from __future__ import annotations

import struct

from tensorkeep.core.tensors.dtypes import DTYPES

LENGTH = struct.Struct("<Q")
METADATA = "__metadata__"
BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
# The header counts 4-bit values along the last dimension, where torch counts pairs of them.
FLOAT4_PAIR = BY_CODE["F4"]
