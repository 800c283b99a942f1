"""What `weights_only` and `allow` mean, for every entry point that makes objects."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterable
from typing import Any, Literal, NamedTuple

from tensorkeep.core.tree.nodes import Call, Global, Table
from tensorkeep.core.tree.opaque import allow_advice
from tensorkeep.errors import OpaqueWarning, UnsafeError, UsageError, listing, printable
from tensorkeep.frameworks.materialize import Materializer
from tensorkeep.frameworks.permissions import Permissions


class StockCaller(NamedTuple):
    """The `weights_only` of code that believes it calls `torch.load`, and knows no `Opaque`."""

    weights_only: bool | None


class Trust:
    """`mode` says what becomes of a class that is neither ordinary data nor allowed."""

    mode: Literal["opaque", "refuse", "run"]

    def __init__(
        self, weights_only: bool | StockCaller | None, allow: Any, pickle_module: Any = None
    ) -> None:
        self.for_stock_caller = isinstance(weights_only, StockCaller)
        if isinstance(weights_only, StockCaller):
            weights_only = weights_only.weights_only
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
        if weights_only is None:
            self.mode = "refuse" if self.for_stock_caller else "opaque"
        else:
            self.mode = "refuse" if weights_only else "run"
        self._allow = allow

    def permissions(self, *, python: bool = True) -> Permissions:
        """Names from Lua or TorchScript are never Python's, whatever they look like."""
        if not python:
            return Permissions(torch_list=False)
        return Permissions(self._allow, everything=self.mode == "run")

    def refuse_foreign(self, maker: Materializer, table: Table, discarded: list[Call]) -> None:
        """Under `weights_only=True`, name all that is foreign before anything is made."""
        if self.mode == "refuse":
            found = table.others + Table.of(discarded).others
            names = {str(name) for name in found if type(name) is Global and maker.is_foreign(name)}
            self._refuse(sorted(names))

    def report_opaque(self, names: Collection[str], file: str, *, python: bool) -> None:
        if self.mode == "refuse":
            self._refuse(names)
        elif names:
            how = "To get the real objects, pass {} in allow=[...]"
            advice = allow_advice(names, how) if python else ""
            warnings.warn(
                f"{printable(file)}: objects of {listing(names, 100)} were loaded as "
                f"inert tensorkeep.Opaque, and none of their code ran. {advice}".strip(),
                OpaqueWarning,
                stacklevel=4,
            )

    @staticmethod
    def _refuse(names: Iterable[str]) -> None:
        if names := list(names):
            how = "If you trust {}, use allow=[...] or torch.serialization.add_safe_globals"
            raise UnsafeError(
                f"with weights_only=True, it cannot use {listing(names, 1000)}",
                f"{allow_advice(names, how)}. tensorkeep.load(f) gives inert objects instead",
            )


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")
