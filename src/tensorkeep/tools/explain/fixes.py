"""Spells out a fix: as a command for a file, and as a call for a live object."""

from __future__ import annotations

import glob
import os
import shlex
from collections.abc import Sequence

from tensorkeep.files.places import base_name
from tensorkeep.formats.catalog import ZIP, Format

_SAVE_OPTIONS = {"--drop-scratch": "drop_scratch=True"}


class FileFixes:
    def __init__(
        self, name: str, format: Format, *, shrinkable: bool, is_module: bool, needs: str = ""
    ) -> None:
        """What is not `shrinkable` is converted first, which makes a module its state dict.

        Args:
            needs: A flag without which `shrink` refuses this checkpoint.
        """
        self._needs = needs
        self._source = f"./{name}" if name.startswith("-") else name
        self._format = format
        self._shrinkable = shrinkable
        self._is_module = is_module
        # Beside a local file, and in the current folder for a URL or a member of an archive.
        local = self._source.rstrip("/" + os.sep) if os.path.exists(name) else base_name(name)
        self._stem, self._suffix = os.path.splitext(local.replace("*", "all"))

    def shrink(self, flag: str = "", drop: Sequence[str] = ()) -> str:
        options = list(dict.fromkeys([*flag.split(), *self._needs.split()]))
        for pattern in drop:
            options += [f"--drop={pattern}"] if pattern.startswith("-") else ["--drop", pattern]
        if self._shrinkable and (self._format.holds_ties or flag != "--dedupe"):
            usual = (self._format.rewritten_as or ZIP).suffixes
            suffix = self._suffix if self._suffix in usual and self._suffix != ".tar" else usual[0]
            return _command("shrink", self._source, f"{self._stem}.small{suffix}", *options)
        if not options or (self._is_module and (drop or flag == "--drop-scratch")):
            return self.convert()
        shrink = _command("shrink", f"{self._stem}.small.pt", f"{self._stem}.smaller.pt", *options)
        return f"{self.convert()} && {shrink}"

    def convert(self) -> str:
        return _command("convert", self._source, f"{self._stem}.small.pt")


class LiveFixes:
    def shrink(self, flag: str = "", drop: Sequence[str] = ()) -> str:
        options = [f"drop={list(drop)!r}"] if drop else []
        options += [_SAVE_OPTIONS[flag]] if flag in _SAVE_OPTIONS else []
        save = f"tensorkeep.save({', '.join(['obj', 'path', *options])})"
        if not flag or flag in _SAVE_OPTIONS:
            return save
        name, _, value = flag.removeprefix("--").replace("-", "_").partition(" ")
        return f"{save}; tensorkeep.shrink(path, small_path, {name}={value or True!r})"

    def convert(self) -> str:
        return "tensorkeep.save(obj, path); tensorkeep.convert(path, 'small.pt')"


Fixes = FileFixes | LiveFixes


def exactly(path: str) -> str:
    """The pattern that matches `path` and no other."""
    return glob.escape(path)


def _command(*words: str) -> str:
    return shlex.join(["tensorkeep", *words])
