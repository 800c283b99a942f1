"""Resuming a run: models, optimizers, random state and the Checkpointer."""

from tensorkeep.core.tree.keys import OWN_KEY as OWN_KEY
from tensorkeep.frameworks import require_supported_torch

require_supported_torch()
