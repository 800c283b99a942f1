"""Trees to live objects and back. `gate.py` decides what a file may run."""

from __future__ import annotations

import re

from tensorkeep.errors import UsageError

_OLDEST = (2, 6)


def require_supported_torch() -> None:
    """Refuse a torch that is too old, before a missing attribute does so less clearly."""
    try:
        import torch
    except ImportError:
        return  # whatever needs torch says so itself
    # Only the first two numbers, since NVIDIA's containers ship 2.6 as "2.6.0a0+ecf3bae".
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
        raise UsageError(
            f"tensorkeep needs torch {_OLDEST[0]}.{_OLDEST[1]} or later, and this is torch "
            f"{torch.__version__}",
            "Upgrade torch. The command line and framework='numpy' work as they are",
        )
