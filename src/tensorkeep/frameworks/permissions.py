"""Which classes and functions the caller lets a file use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable
from functools import reduce
from typing import Any

from tensorkeep.core.tree.nodes import Global
from tensorkeep.errors import UsageError

REFUSED: Any = object()
_TENSOR_MAKERS = ("torch.nested.", "torch.distributed.tensor.")
_RENAMED = {"torch.tensor": "torch._tensor"}


class Permissions:
    """`allow` holds classes and functions, `(object, "saved.name")` pairs, or dotted names."""

    def __init__(
        self, allow: Any = (), *, everything: bool = False, torch_list: bool = True
    ) -> None:
        self.everything = everything
        self._objects: dict[str, Any] = {}
        self._names: set[str] = set()
        if torch_list and sys.modules.get("torch"):
            self._add(sys.modules["torch"].serialization.get_safe_globals())
        self._add([allow] if isinstance(allow, str | type) or callable(allow) else allow)

    def forget_torch(self) -> None:
        """torch allows some functions of its own, which fail on anything but its tensors."""
        self._objects = {k: v for k, v in self._objects.items() if not k.startswith(_TENSOR_MAKERS)}

    def allows(self, name: Global) -> bool:
        return self.everything or str(name) in self._objects or str(name) in self._names

    def has(self, obj: object) -> bool:
        return any(obj is allowed for allowed in self._objects.values())

    def pairs(self) -> list[tuple[Any, str]]:
        """What is allowed, in the form that torch's `safe_globals` takes."""
        return [(self.resolve(Global.parse(name)), name) for name in {*self._objects, *self._names}]

    def resolve(self, name: Global) -> Any:
        """The object of that name, or `REFUSED`."""
        if str(name) in self._objects:
            return self._objects[str(name)]
        if not self.allows(name):
            return REFUSED
        module = importlib.import_module(_RENAMED.get(name.module, name.module))
        found = self._objects[str(name)] = reduce(getattr, name.name.split("."), module)
        return found

    def _add(self, entries: Iterable[Any]) -> None:
        for entry in entries:
            if isinstance(entry, str):
                self._names.add(entry)
                # A file names a class where it is defined, and not where it is imported from.
                module, name = Global.parse(entry)
                found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
                self._add([found] if isinstance(found, type) else [])
            elif isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], str):
                self._objects[entry[1]] = entry[0]
            elif hasattr(entry, "__qualname__"):
                self._objects[f"{entry.__module__}.{entry.__qualname__}"] = entry
            else:
                raise UsageError(
                    f"allow= takes classes, functions, dotted names or (object, name) pairs, "
                    f"not {entry!r:.80}"
                )
