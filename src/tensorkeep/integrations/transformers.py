"""`attach(trainer)`: a Hugging Face Trainer's steps are whole, checked and saved in the background.

The Trainer still decides what a step holds. It is only told to save into a staging folder, where
its own retention finds nothing to delete.
"""

from __future__ import annotations

import ast
import importlib
import inspect
import os
import re
import signal
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache, partial, update_wrapper
from types import CodeType
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch.distributed as dist

from tensorkeep.errors import CorruptError, TensorkeepWarning, UsageError, about, listing, printable
from tensorkeep.files import commit, system
from tensorkeep.files.versions import ABSENT, local_version
from tensorkeep.integrations.staging import STAGING, DeferredWrites, StagingFolder
from tensorkeep.runs import manifest
from tensorkeep.runs.layouts import TRAINER, TRAINER_STEP, matching
from tensorkeep.runs.retention import Policy, plan
from tensorkeep.runs.run import read_run
from tensorkeep.runs.step import Step
from tensorkeep.tools.prune import carry_out
from tensorkeep.tools.steps import latest
from tensorkeep.training.background import Background, Termination
from tensorkeep.training.ranks import Ranks

__all__ = ["attach"]

if TYPE_CHECKING:
    Trainer: Any
    TrainerCallback = object
else:
    from transformers import Trainer, TrainerCallback

# All that we know of Transformers beyond its public interface.
_OLDEST, _TOO_NEW = (4, 57), (6, 0)
_SAVE_STEP = "_save_checkpoint"
_RUN_FOLDER = "_get_output_dir"
_AFTER_STEP = "_maybe_log_save_evaluate"
_LOAD_BEST = "_load_best_model"
_PUSH = "_push_from_checkpoint"
_FIRST_PARAMETERS = {
    _SAVE_STEP: ["model", "trial"],
    _RUN_FOLDER: ["trial"],
    _AFTER_STEP: ["tr_loss", "grad_norm", "model", "trial"],
    _LOAD_BEST: [],
    _PUSH: ["checkpoint_folder"],
}
_WRITERS = (
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
)
_UPLOAD_SWITCHES = {  # an `on_save` that does nothing unless this attribute turns it on
    "WandbCallback.on_save": "_log_model",
    "MLflowCallback.on_save": "_log_artifacts",
    "ClearMLCallback.on_save": "_log_model",
    "NeptuneCallback.on_save": "_should_upload_checkpoint",
}
_OWN_FILES = re.compile(
    r"((pytorch|adapter)_)?model([-._].*)?\.(safetensors|bin)(\.index\.json)?|pytorch_model_fsdp.*"
    r"|(optimizer|scheduler|scaler|rng_state)(_\d+)?(\.pth?|\.bin)?|global_step\d+|latest"
    r"|checkpoint-is-incomplete\.txt|\.tmp\w+"
)


def attach(trainer: Any, *, background: bool = True, keep_optimizer: int | None = None) -> None:
    """Make `trainer.train` survive kills, damage and SIGTERM. Call it on every rank.

    Args:
        background: With False, training goes on only once a step is durable.
        keep_optimizer: How many of the newest steps keep their training state. By default, all.
    """
    _require_supported(trainer)
    if keep_optimizer is not None and (type(keep_optimizer) is not int or keep_optimizer < 1):
        raise UsageError(
            f"keep_optimizer is a whole number from 1 up, or None, not {keep_optimizer!r:.80}",
            "To save no training state at all, use save_only_model=True",
        )
    run = os.fspath(trainer.args.output_dir)
    commit.restore_replaced(os.path.join(run, _staging_name(trainer)), run)  # before `latest` looks
    train = partial(_train, trainer, trainer.train, (Ranks(), background, keep_optimizer))
    trainer.train = update_wrapper(train, trainer.train)


def _require_supported(trainer: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise UsageError(f"attach takes a transformers.Trainer, not a {type(trainer).__name__}")
    version = importlib.import_module("transformers").__version__
    advice = "Install transformers 4.57 to 5.27, upgrade tensorkeep, or train without attach"
    if not _OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) < _TOO_NEW:
        raise UsageError(f"attach does not know how transformers {version} saves", advice)
    if changed := [name for name in _FIRST_PARAMETERS if not _is_as_known(name)]:
        raise UsageError(f"transformers {version} has changed Trainer's {listing(changed)}", advice)
    if trainer.args.world_size > 1 and not dist.is_initialized():
        raise UsageError("attach needs torch.distributed to keep several processes together")


def _is_as_known(name: str) -> bool:
    if not inspect.isfunction(method := getattr(Trainer, name, None)):
        return False
    if name == _SAVE_STEP and not _asks_for_folder(method):
        return False
    known = _FIRST_PARAMETERS[name]
    return [*inspect.signature(method).parameters][1 : len(known) + 1] == known


def _staging_name(trainer: Any) -> str:
    """The Trainer pushes all of its folder to the Hub, except what begins with an underscore."""
    return f"_{STAGING}" if trainer.args.push_to_hub else STAGING


def _train(trainer: Any, stock: Any, settings: Any, /, *args: Any, **options: Any) -> Any:
    """Stands for `trainer.train`. Between its calls, the trainer is as stock."""
    if any(isinstance(each, _Training) for each in trainer.callback_handler.callbacks):
        return stock(*args, **options)  # a later `attach` is in charge
    training = _Training(trainer, *settings)
    with training.hooked():
        if args:
            args = training.checked(args[0]), *args[1:]
        elif "resume_from_checkpoint" in options:
            options["resume_from_checkpoint"] = training.checked(options["resume_from_checkpoint"])
        return stock(*args, **options)


class _Training(TrainerCallback):
    """One call of `train`. Every rank takes the same path through it."""

    def __init__(self, trainer: Any, ranks: Ranks, background: bool, keep_optimizer: int | None):
        self._trainer, self._ranks = trainer, ranks
        self._in_background, self._keep_optimizer = background, keep_optimizer
        self._background, self._writes = Background(), DeferredWrites()
        self._staging: StagingFolder | None = None
        self._termination: Termination | None = None
        self._without_limit = ExitStack()
        self._saved_step = self._ended_step = 0
        self._doubts: list[str] = []
        self._after_callbacks: Callable[[], None] | None = None

    @contextmanager
    def hooked(self) -> Iterator[None]:
        trainer = self._trainer
        hooks: dict[str, Callable[..., Any]] = {
            _SAVE_STEP: self._save_step,
            _AFTER_STEP: self._after_step,
            _LOAD_BEST: self._load_best,
            "get_batch_samples": self._next_batches,
            "log": self._log,
        }
        with ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                self._termination = Termination()
                undo.callback(self._termination.close)
            undo.callback(self._writes.release)
            undo.enter_context(self._without_limit)
            for name, hook in hooks.items():
                undo.enter_context(
                    patch.object(trainer, name, partial(hook, getattr(trainer, name)))
                )
            trainer.callback_handler.callbacks.insert(0, self)  # so that the others come after
            undo.callback(trainer.remove_callback, type(self))
            try:
                yield
                self._settle()
                self._wait()
            except BaseException:
                if self._termination:  # dying of the signal now would hide why training ended
                    self._termination.requested = False
                raise
            finally:  # after an error the other ranks may be anywhere, so they are not asked
                if unseen := self._background.finish():
                    raise unseen

    def checked(self, step: Any) -> Any:
        """The step that `resume_from_checkpoint` means, once it has been read in full."""
        args, newest = self._trainer.args, None
        with self._ranks.all_or_none():
            if self._ranks.rank == 0 and step is True:
                newest = latest(args.output_dir)
            if self._ranks.rank == 0 and (folder := newest if step is True else step):
                found = _step_in(folder, read=not newest)
                if (
                    found
                    and found.is_finished
                    and not (found.has_optimizer or args.save_only_model)
                ):
                    self._doubts.append(f"{folder} has no optimizer state, which starts afresh")
        return self._ranks.gather(newest)[0] or step  # for True, the Trainer says there is none

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._wait()  # the loop begins again when it looks for a batch size that fits
        self._saved_step = self._ended_step = start = state.global_step
        _find_best(state, args.output_dir)
        if args.save_strategy == "no":
            return
        staging = self._staging_in(args.output_dir)
        retain = self._retention(staging)

        def look_over_run() -> None:
            retain()  # a killed run may have left a deletion undone
            if staging.leads and not state.is_hyper_param_search:
                self._doubts += _steps_ahead(staging.run, start)

        self._background.start(look_over_run)

    def _log(self, stock: Any, logs: Any, *args: Any, **options: Any) -> Any:
        if "train_runtime" in logs:
            self._wait()
            # With a limit of 1, the Trainer would now delete all but the best step, unchecked.
            no_limit = patch.object(self._trainer.args, "save_total_limit", None)
            self._without_limit.enter_context(no_limit)
        return stock(logs, *args, **options)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._background.join()  # the other callbacks may look at the best step so far

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._without_limit.close()
        self._wait()

    def _next_batches(self, stock: Any, *args: Any, **options: Any) -> Any:
        """Resumed from its very last step, the Trainer would take one step more."""
        if self._trainer.state.global_step < self._trainer.state.max_steps:
            return stock(*args, **options)
        self._trainer.control.should_training_stop = True
        return [], None

    def _load_best(self, stock: Any) -> None:
        self._wait()
        best = self._trainer.state.best_model_checkpoint
        with self._ranks.all_or_none():
            # DeepSpeed loads the best model from among its training state.
            if self._ranks.rank == 0 and (
                self._trainer.is_deepspeed_enabled or not _check_weights(best)
            ):
                _step_in(best, read=True)
        stock()

    def _after_step(self, stock: Any, *args: Any, **options: Any) -> None:
        """The Trainer calls this after each step, and once more at the end of an epoch."""
        stock(*args, **options)
        self._settle()
        trainer, state = self._trainer, self._trainer.state
        has_epoch_end_to_come = state.epoch % 1 == 0 and state.global_step != self._ended_step
        self._ended_step = state.global_step
        if not self._termination or has_epoch_end_to_come:  # a resumed run would skip that
            return
        if any(self._ranks.gather(self._termination.requested)):
            if state.global_step != self._saved_step:
                getattr(trainer, _SAVE_STEP)(*args[2:4])
                trainer.callback_handler.on_save(trainer.args, state, trainer.control)
                self._settle()
            self._wait()
            raise SystemExit(128 + signal.SIGTERM)

    def _save_step(self, own: Any, model: Any, trial: Any, *args: Any, **options: Any) -> None:
        """A subclass's code never runs while writes are deferred, so its own files are real."""
        self._settle()
        self._wait()
        trainer = self._trainer
        methods = [own, *(vars(each).get(_SAVE_STEP) for each in type(trainer).__mro__)]
        overrides = [each for each in methods if each and not _is_stock(each)]
        by_path = [each for each in overrides if not _asks_for_folder(each)]
        only_prepare = all(map(_only_prepares, by_path))
        if not overrides or (only_prepare and by_path != overrides):  # all of it can be staged
            self._save(trial, partial(own, model, trial, *args, **options), bool(overrides))
            return
        # This subclass finds the step by itself, so it has to be there when `super()` returns.
        stock = getattr(Trainer, _SAVE_STEP)

        def save(caller: Any, *args: Any, **options: Any) -> None:
            if caller is trainer:
                self._save(trial, partial(stock, caller, *args, **options), not only_prepare)
            else:  # another thread's
                stock(caller, *args, **options)

        with patch.object(Trainer, _SAVE_STEP, save):
            own(model, trial, *args, **options)
        number = trainer.state.global_step
        path = os.path.join(trainer.args.output_dir, f"checkpoint-{number}")
        if self._saved_step != number and os.path.isdir(path):
            cause = f"{type(trainer).__name__} wrote {path} by itself, so a kill can tear it"
            self._doubts.append(f"{cause}. Have its {_SAVE_STEP} call super()")

    def _save(self, trial: Any, save: Callable[[], None], is_needed_at_once: bool) -> None:
        self._wait()
        trainer, state = self._trainer, self._trainer.state
        staging = self._staging_in(getattr(trainer, _RUN_FOLDER)(trial=trial))
        run, name = staging.run, f"checkpoint-{state.global_step}"
        staged, path = os.path.join(staging.folder, name), os.path.join(run, name)
        can_wait = self._in_background and not (is_needed_at_once or _is_read_at_once(trainer))
        is_deferred = all(self._ranks.gather(can_wait))
        _find_best(state, run)
        pushes: list[str] = []
        try:
            system.make_folders(staging.folder)
            with (
                patch.object(trainer, _RUN_FOLDER, lambda trial: staging.folder),
                patch.object(trainer, _PUSH, pushes.append),
                self._writes.below(staged) if is_deferred else nullcontext(),
            ):
                save()
            if state.best_model_checkpoint == staged:
                state.best_model_checkpoint = path
                if trainer.args.should_save:
                    state.save_to_json(os.path.join(staged, TRAINER.record))
        except BaseException:
            with suppress(OSError):
                staging.clear()
            raise
        retain = self._retention(staging)

        def finish() -> None:
            staging.commit(name, self._writes.write, TRAINER.record, _OWN_FILES)
            if is_deferred:
                retain()

        self._background.start(finish)
        self._saved_step = state.global_step
        if not is_deferred:
            self._wait()
            before = local_version(path) if staging.leads else None

            def after_callbacks() -> None:
                if before and local_version(path) not in (before, ABSENT):
                    manifest.write(path)
                retain()

            self._after_callbacks = after_callbacks
        if pushes:
            getattr(trainer, _PUSH)(path)

    def _staging_in(self, run: str | os.PathLike[str]) -> StagingFolder:
        if not self._staging or self._staging.run != os.fspath(run):
            self._staging = StagingFolder(os.fspath(run), _staging_name(self._trainer), self._ranks)
        return self._staging

    def _retention(self, staging: StagingFolder) -> Callable[[], None]:
        """What to do once the current step is durable. Training may have gone on by then."""
        args, state = self._trainer.args, self._trainer.state
        newest, best = state.global_step, os.path.basename(state.best_model_checkpoint or "")
        limit = max(args.save_total_limit or 0, 0) or None
        # DeepSpeed loads the best model from among its training state.
        policy = Policy(limit, None, self._keep_optimizer, self._trainer.is_deepspeed_enabled)

        def retain() -> None:
            if newest and staging.leads and args.should_save and (limit or self._keep_optimizer):
                self._doubts += _prune(staging.run, newest, best, policy)

        return retain

    def _settle(self) -> None:
        """Callbacks and subclasses may change a new step. Until they have, the old ones stay."""
        if job := self._after_callbacks:
            self._after_callbacks = None
            self._ranks.gather(None)
            self._background.start(job)
            self._wait()

    def _wait(self) -> None:
        with self._ranks.all_or_none():
            if failure := self._background.finish():
                raise failure
        while self._doubts:
            warnings.warn(printable(self._doubts.pop()), TensorkeepWarning, stacklevel=2)


def _prune(folder: str, newest: int, best: str, policy: Policy) -> list[str]:
    """Later steps are of a run that was rolled back. Returns what to warn of."""
    with read_run(folder) as run:
        steps = [step for step in _own(run.steps) if (step.name.number or 0) <= newest]
        for step in steps:
            step.is_best = step.path == best
        older = [step for step in steps if step.is_finished][: -(policy.keep_last or 0)]
        if policy.keep_last and any(step.is_best for step in older):  # which counts as one of them
            policy = replace(policy, keep_last=max(policy.keep_last - 1, 1))
        outcomes = carry_out(plan(steps, policy)).values()
    doubts = [
        f"{o.path} could not be deleted: {o.reason}" for o in outcomes if o.action == "failed"
    ]
    if steps and (last := steps[-1]).status != "sound":
        doubts.append(f"{last.place} is {last.status}: {last.cause}. The last sound step stays too")
    return doubts


def _steps_ahead(folder: str, start: int) -> list[str]:
    """What to warn of. They are not deleted, since not resuming may have been the mistake."""
    with read_run(folder) as run:
        for step in reversed(_own(run.steps)):
            if (step.name.number or 0) > start and step.check():
                cause = f"{step.place} is ahead of this run, so a restart would resume from it"
                return [f"{cause}. Move the steps above {start} away, or use another output_dir"]
    return []


def _own(steps: list[Step]) -> list[Step]:
    return [step for step in steps if re.fullmatch(TRAINER_STEP, step.path)]


def _find_best(state: Any, run: str) -> None:
    """As the Trainer does when it saves, in case the run has moved."""
    if os.path.isdir(best := os.path.join(run, f"checkpoint-{state.best_global_step}")):
        state.best_model_checkpoint = best


def _step_in(folder: Any, *, read: bool) -> Step | None:
    """Raises if it is damaged. If there is none, that is for the Trainer to say."""
    if not os.path.isdir(folder):
        return None
    with read_run(name := os.fspath(folder)) as run:
        step = next((each for each in run.steps if not each.path), None)
        if step and read and not step.check() and step.status == "damaged":
            raise CorruptError(step.cause, "tensorkeep.latest finds a sound step", file=name)
        return step


def _check_weights(folder: str) -> bool:
    """Whether its manifest alone vouches for them. People delete the optimizers of older steps."""
    step = _step_in(folder, read=False)
    if not step or manifest.NAME not in step.paths:
        return False
    with about(folder):
        listed = manifest.read(step.folder)
        weights = {path: listed[path] for path in matching(TRAINER.weights, listed)}
        manifest.check_sizes(weights, step.files)
        manifest.check_contents(weights, step.folder)
    return bool(weights) and all("crc32" in facts for facts in weights.values())


def _is_read_at_once(trainer: Any) -> bool:
    """Whether any code might look at a step's files before the next step of training."""
    writers = [getattr(trainer, name, None) for name in _WRITERS]
    writers.append(getattr(trainer.model, "save_pretrained", None))
    return (
        (trainer.args.push_to_hub and trainer.args.hub_strategy != "end")
        or any(map(_acts_on_save, trainer.callback_handler.callbacks))
        or not all(map(_is_stock, filter(None, writers)))
    )


def _acts_on_save(callback: Any) -> bool:
    if not (code := getattr(callback.on_save, "__code__", None)):
        return True
    if switch := _UPLOAD_SWITCHES.get(callback.on_save.__qualname__):
        return getattr(callback, switch, True) not in (None, False, "false", "end")
    return bool(code.co_names or code.co_freevars)  # without any, it can call nothing


def _is_stock(method: Any) -> bool:
    """By where its code is, since a wrapper takes on the `__module__` of what it wraps."""
    home: str = getattr(method, "__globals__", {}).get("__name__", "")
    return home.startswith(("transformers.", "peft."))


def _asks_for_folder(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and _RUN_FOLDER in code.co_names


def _only_prepares(method: Any) -> bool:
    """Whether an override calls its parent once, and last, as most of TRL's do."""
    code = getattr(method, "__code__", None)  # of a decorator's wrapper, if it has one
    return code is not None and _ends_with_parent(code)


@cache
def _ends_with_parent(code: CodeType) -> bool:
    with suppress(OSError, SyntaxError):  # there is no source to go by
        source = textwrap.dedent(inspect.getsource(code))
        match ast.parse(source).body:
            case [ast.FunctionDef(body=[*_, ast.Expr(last) | ast.Return(last)])] if last:
                is_last = ast.unparse(last).startswith(f"super().{_SAVE_STEP}(")
                return is_last and source.count(f".{_SAVE_STEP}(") == 1
    return False
