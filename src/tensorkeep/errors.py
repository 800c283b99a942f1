"""Every error and warning of ours. Each also inherits what callers of stock torch catch."""

from __future__ import annotations

import pickle
from collections.abc import Iterable

FETCH_OR_RECOVER = "Fetch the file again, or get the intact tensors with `tensorkeep recover`"


class TensorkeepError(Exception):
    """The base of our errors. Failures of the operating system stay `OSError`."""

    file: str | None = None  # the one at fault
    paths: tuple[str, ...] = ()  # of the tensors or other values in it that are concerned
    cause: str = ""  # what is wrong
    advice: str = ""  # what to do about it

    def __init__(
        self,
        cause: str = "",
        advice: str = "",
        *,
        file: str | None = None,
        paths: Iterable[str] = (),
    ) -> None:
        self.file, self.paths, self.cause, self.advice = file, tuple(paths), cause, advice
        super().__init__(f"{self._finding()}. {advice}" if advice else self._finding())

    def __str__(self) -> str:
        message = printable(super().__str__())
        return f"{printable(self.file)}: {message}" if self.file else message

    def _finding(self) -> str:
        return self.cause


class FormatError(TensorkeepError, pickle.UnpicklingError, RuntimeError):
    """The file is not a checkpoint, or is of a kind that cannot be read."""


class EmptyFileError(FormatError, EOFError):
    """There is nothing to read, which also ends a loop over the objects of one stream."""


class CorruptError(TensorkeepError, pickle.UnpicklingError, RuntimeError):
    """The file is a checkpoint, but damaged."""

    def _finding(self) -> str:
        match self.paths:
            case ():
                return self.cause
            case ("",):
                return f"the tensor is damaged: {self.cause}"
            case (_,):
                return f"tensor {listing(self.paths)} is damaged: {self.cause}"
        return f"tensors {listing(self.paths)} are damaged: {self.cause}"


class TruncatedError(CorruptError, EOFError):
    """The file ends before its content does."""


class UnsafeError(TensorkeepError, pickle.UnpicklingError, RuntimeError):
    """Loading would run code that the caller has not allowed."""


class ProgramError(UnsafeError):
    """The pickle is a program and not a description of objects, so no tree can stand for it."""


class LimitError(TensorkeepError, pickle.UnpicklingError, RuntimeError):
    """The file asks for more than one of the `Limits` allows."""


class MismatchError(TensorkeepError, ValueError, RuntimeError):
    """Saved state does not fit the object that it is restored into."""


class UsageError(TensorkeepError, ValueError, RuntimeError):
    """The call asks for something that cannot be done as asked."""


class UnsavableError(
    TensorkeepError, pickle.PicklingError, TypeError, AttributeError, RuntimeError
):
    """The object holds something that the file cannot."""


class TensorkeepWarning(UserWarning):
    """The base of our warnings."""


class OpaqueWarning(TensorkeepWarning):
    """Some objects were loaded as `Opaque`, because their classes were not allowed."""


class about:  # noqa: N801
    """Name `file` in errors raised by code that does not know which file it works on."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, TensorkeepError):
            error.file = error.file or self._file


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a file cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quote the first few `names` for a message."""
    names = list(names)
    shown = ", ".join(repr(name[:200]) for name in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
