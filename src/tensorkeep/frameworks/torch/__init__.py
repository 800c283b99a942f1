"""The torch adapter."""

from tensorkeep.frameworks.torch_version import require_supported_torch

require_supported_torch()
