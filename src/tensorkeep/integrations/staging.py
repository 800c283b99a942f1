"""Has another library write its step into a hidden folder, in the background, and commits it."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from tensorkeep.core.gc import collector_paused
from tensorkeep.core.tensors.views import Tensor
from tensorkeep.core.tree.nodes import Node
from tensorkeep.errors import about
from tensorkeep.files import commit, places, system
from tensorkeep.files.temporary import HIDDEN
from tensorkeep.formats.safetensors import SafetensorsFile, why_not
from tensorkeep.formats.zip.writer import ZipFile
from tensorkeep.frameworks.capture import capture
from tensorkeep.runs import manifest
from tensorkeep.training.background import Snapshots
from tensorkeep.training.ranks import Ranks

STAGING = f"{HIDDEN}-staging"
_SAFETENSORS_WRITERS = {  # the names under which libraries have imported `save_file`
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}
_LayOut = Callable[[Node], ZipFile | SafetensorsFile]


class DeferredWrites:
    """Has `torch.save` and safetensors take a snapshot, which `write` later makes their file."""

    def __init__(self) -> None:
        self._snapshots: list[Snapshots] = []  # the nth file of each step reuses the nth buffer
        self._pending: dict[str, tuple[Callable[[], Node], _LayOut]] = {}
        self._folder = ""

    @contextmanager
    def below(self, folder: str) -> Iterator[None]:
        """Files elsewhere, and calls with unusual options, are written at once as ever."""
        self._folder, self._pending = os.path.join(os.path.abspath(folder), ""), {}
        with ExitStack() as patches:
            patches.enter_context(collector_paused())
            patches.enter_context(patch.object(torch, "save", partial(self._pt, torch.save)))
            for home, name in _SAFETENSORS_WRITERS.items():
                if stock := getattr(sys.modules.get(home), name, None):
                    ours = partial(self._safetensors, stock)
                    patches.enter_context(patch.object(sys.modules[home], name, ours))
            yield

    def write(self) -> None:
        pending, self._pending = self._pending, {}
        for path, (copied, lay_out) in pending.items():
            if os.path.exists(path):  # or the library has deleted it again
                commit.remove(path)
                with about(path), places.open_sink(path, durable=True) as sink:
                    lay_out(copied()).write(sink)

    def release(self) -> None:
        while self._snapshots:
            self._snapshots.pop().release()

    def _pt(self, stock: Any, obj: object, f: Any, *args: Any, **options: Any) -> None:
        is_usual = not args and options in ({}, {"_use_new_zipfile_serialization": True})
        if is_usual and isinstance(obj, Mapping) and (path := self._own(f)):
            self._defer(path, capture(obj), ZipFile.of)
        else:
            stock(obj, f, *args, **options)

    def _safetensors(self, stock: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        if path := self._own(filename):
            tree: Any = capture({name: tensors[name].detach() for name in sorted(tensors)})
            if all(type(each) is Tensor and not why_not(name, each) for name, each in tree.items()):
                lay_out: Any = partial(SafetensorsFile, metadata=metadata and {**metadata})
                self._defer(path, tree, lay_out)
                return
        stock(tensors, filename, metadata=metadata)

    def _own(self, place: object) -> str | None:
        path = os.path.abspath(places.path_of(place) or os.sep)
        return path if path.startswith(self._folder) else None

    def _defer(self, path: str, tree: Node, lay_out: _LayOut) -> None:
        system.close(system.open(path, os.O_WRONLY | os.O_CREAT))
        number = [*self._pending, path].index(path)
        if number == len(self._snapshots):
            self._snapshots.append(Snapshots())
        self._pending[path] = self._snapshots[number].begin(tree), lay_out


class StagingFolder:
    """The hidden folder in `run` into which all ranks write a step. Every rank makes one.

    Ranks may see the same disk or each node its own, so one rank leads for each folder there is.
    """

    def __init__(self, run: str, name: str, ranks: Ranks) -> None:
        self.run, self.folder = run, os.path.join(run, name)
        self._ranks = ranks
        self.leads = False
        claim = os.path.join(self.folder, ranks.gather(secrets.token_hex(8))[0])
        for is_turn in (ranks.rank == 0, ranks.rank != 0):
            with ranks.all_or_none(), suppress(FileExistsError):
                if is_turn:
                    system.make_durable_folders(self.folder)
                    system.close(system.open(claim, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                    self.leads = True
        with ranks.all_or_none():
            self._began = os.stat(claim).st_mtime_ns if self.leads else 0  # by the disk's clock
            self.clear()

    def commit(
        self, name: str, write: Callable[[], None], last: str, stale: re.Pattern[str]
    ) -> None:
        """Once every rank's `write` has succeeded, move the step `name` into the run.

        Args:
            last: The file that tells the library that the step is finished.
            stale: The files of an earlier run's step of that name that must not outlive it.
        """
        staged, path = os.path.join(self.folder, name), os.path.join(self.run, name)
        try:
            with self._ranks.all_or_none(in_background=True):
                write()
            with self._ranks.all_or_none(in_background=True):
                if self.leads:
                    self._move_out_all_but(name)
                if self.leads and os.path.isdir(staged):
                    manifest.write(staged)
                    self._copy_others(path, staged, stale)
                    commit.commit_folder(staged, path, last)
        finally:
            with suppress(OSError):  # the next start tries again
                self.clear()

    def clear(self) -> None:
        if self.leads:
            commit.restore_replaced(self.folder, self.run)
            commit.remove(os.path.join(self.run, commit.REMOVED))
            commit.remove(self.folder)

    def _move_out_all_but(self, step: str) -> None:
        """What was written beside the step was meant for the run's own folder."""
        for name in set(os.listdir(self.folder)) - {step}:
            source, target = os.path.join(self.folder, name), os.path.join(self.run, name)
            if os.path.isdir(source) and not os.path.islink(source):
                shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.move(source, target)

    def _copy_others(self, old: str, staged: str, stale: re.Pattern[str]) -> None:
        """Those are people's notes, or what a callback or a subclass has just written there."""
        for name in set(os.listdir(old) if os.path.isdir(old) else ()) - set(os.listdir(staged)):
            source = os.path.join(old, name)
            if not stale.fullmatch(name) or os.lstat(source).st_mtime_ns > self._began:
                copy: Any = shutil.copytree if os.path.isdir(source) else shutil.copy2
                copy(source, os.path.join(staged, name))
