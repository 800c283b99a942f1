"""The scalar types that ml_dtypes adds to numpy, such as bfloat16."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from tensorkeep.core.tree.nodes import Global
from tensorkeep.frameworks.safe_types.registry import Known

KNOWN = Known(
    references={
        Global("ml_dtypes", kind.__name__): kind
        for kind in (getattr(ml_dtypes, name) for name in ml_dtypes.__all__)
        if isinstance(kind, type) and issubclass(kind, np.generic)
    }
)
