"""What `weights_only` and `allow` mean, for every entry point that makes objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from tensorkeep.core.tree.nodes import Call, Global, Node, Table
from tensorkeep.errors import OpaqueWarning, UnsafeError, UsageError, listing, printable
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.frameworks.permissions import Permissions

_for_stock_caller: ContextVar[bool] = ContextVar("for_stock_caller", default=False)


def standing_in_for_stock(load: Callable[..., Any]) -> Callable[..., Any]:
    """`load` for code that believes that it calls `torch.load`, and knows nothing of `Opaque`."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        token = _for_stock_caller.set(True)
        try:
            return load(*args, **kwargs)
        finally:
            _for_stock_caller.reset(token)

    return stand_in


class Trust:
    def __init__(self, weights_only: bool | None, allow: Any, pickle_module: Any = None) -> None:
        on = _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD")
        off = _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        if on and off:
            raise UsageError(
                "only one of TORCH_FORCE_WEIGHTS_ONLY_LOAD and TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD "
                "may be set"
            )
        if on:
            weights_only = True
        elif weights_only is None and (off or pickle_module is not None):
            if off:
                message = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD is set, forcing weights_only=False"
                warnings.warn(message, UserWarning, stacklevel=3)
            weights_only = False
        if weights_only and pickle_module is not None:
            raise UsageError("weights cannot be loaded safely through an explicit pickle_module")
        self.for_stock_caller = _for_stock_caller.get()
        self.strict = self.for_stock_caller if weights_only is None else bool(weights_only)
        self.complete = weights_only is not None and not weights_only
        self._allow = allow

    def permissions(self, *, python: bool = True) -> Permissions:
        """Names from Lua or TorchScript are never Python's, whatever they look like."""
        if not python:
            return Permissions(torch_list=False)
        return Permissions(self._allow, everything=self.complete)

    def refuse_foreign(self, maker: Materializer, table: Table, discarded: list[Call]) -> None:
        """Under `weights_only=True`, name all that is foreign before anything is made."""
        if self.strict:
            found = table.others + Table.of(discarded).others
            names = {str(name) for name in found if type(name) is Global and maker.is_foreign(name)}
            self._refuse(sorted(names))

    def make(self, maker: Materializer, tree: Node, file: str, *, python: bool = True) -> Any:
        made = maker.copy(tree)
        if self.strict:
            self._refuse(maker.opaque_names)
        elif maker.opaque_names:
            advice = "To get the real objects, pass their classes in allow=[...]" if python else ""
            warnings.warn(
                f"{printable(file)}: objects of {listing(maker.opaque_names, 100)} were loaded as "
                f"inert tensorkeep.Opaque, and none of their code ran. {advice}".strip(),
                OpaqueWarning,
                stacklevel=3,
            )
        return made

    @staticmethod
    def _refuse(names: Iterable[str]) -> None:
        if names := list(names):
            raise UnsafeError(
                f"with weights_only=True, it cannot use {listing(names, 1000)}",
                "Pass those that you trust in allow=[...] or to "
                "torch.serialization.add_safe_globals, or get them as inert objects from "
                "tensorkeep.load(f)",
            )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")
