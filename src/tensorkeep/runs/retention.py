"""Which steps may go, or lose their optimizer state. The last that can be resumed never does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from tensorkeep.errors import UsageError
from tensorkeep.files import places, system
from tensorkeep.runs.step import Step


@dataclass(frozen=True)
class Policy:
    keep_last: int | None = None
    keep_every: int | None = None
    keep_optimizer: int | None = None
    best_keeps_optimizer: bool = True

    def __post_init__(self) -> None:
        for name, least in (("keep_last", 0), ("keep_every", 1), ("keep_optimizer", 0)):
            if (count := getattr(self, name)) is not None and (
                type(count) is not int or count < least
            ):
                raise UsageError(f"{name} is a whole number from {least} up, not {count!r:.80}")


@dataclass
class Plan:
    going: list[Step] = field(default_factory=list)  # oldest first
    losing_optimizer: list[Step] = field(default_factory=list)
    reasons: dict[Step, str] = field(default_factory=dict)  # why each of the others is spared
    relied_on: set[Step] = field(default_factory=set)  # read in full, and found sound

    def sync(self) -> None:
        """The trainer may not have, and a power cut must not find old steps gone and new empty."""
        for step in (each for each in self.relied_on if not places.is_remote(each.place)):
            files = list(map(step.place_of, step.paths))
            for path in (*files, *{places.parent(each) for each in (step.place, *files)}):
                with suppress(FileNotFoundError):  # which `require_current` will tell
                    system.sync_folder(path)  # it serves for a file too

    def require_current(self) -> None:
        """Call this before each loss."""
        if not all(step.is_unchanged() for step in self.relied_on):
            raise UsageError("the step that was to take its place has changed meanwhile")


def plan(
    steps: Sequence[Step], policy: Policy, protected: Collection[Step] = (), *, read: bool = True
) -> Plan:
    """Steps are read in full only where another's fate depends on them.

    Without `read`, none is, and the plan is only a forecast.
    """
    planner = _Planner(policy, protected, read)
    for step in reversed(steps):
        planner.decide(step)
    result = planner.plan
    newest = {id(step.series): step for step in steps if step.status == "sound"}
    needed = defaultdict(list)
    for step in {*result.relied_on, *newest.values()}:
        needed[step.parent, step.name.counters].append(step)
    for losers in (result.going, result.losing_optimizer):
        for step in losers:
            for partner in needed[step.parent, step.name.counters]:
                if _may_be_saved_together(step, partner):
                    result.reasons[step] = f"it was saved with {partner.path}"
        losers[:] = [step for step in reversed(losers) if step not in result.reasons]
    return result


def _may_be_saved_together(step: Step, other: Step) -> bool:
    """G_100.pth is of no use without D_100.pth. Unlike a sweep's, they differ or keep pace."""
    if step.series is other.series or other.name.role:
        return False
    keeps_pace = step.series[-2].name.counters <= other.series[-1].name.counters
    return keeps_pace or step.shapes != other.shapes


class _Planner:
    def __init__(self, policy: Policy, protected: Collection[Step], read: bool) -> None:
        self.plan = Plan()
        self._policy, self._protected, self._read = policy, protected, read
        self._staying: dict[int, list[Step]] = {}  # by series, newest first

    def decide(self, step: Step) -> None:
        """All newer steps have been decided."""
        policy, staying = self._policy, self._staying.setdefault(id(step.series), [])
        keep_last = 1 if policy.keep_last is None and policy.keep_every else policy.keep_last
        reason = self._pin(step) or self._why_needed(step, staying, keep_last, of_optimizer=False)
        if reason is None:
            self.plan.going.append(step)
            return
        is_pinned = step in self._protected or (step.is_best and policy.best_keeps_optimizer)
        if step.has_optimizer and step.is_finished and not (is_pinned or step.is_link):
            need = self._why_needed(step, staying, policy.keep_optimizer, of_optimizer=True)
            if need is None:
                self.plan.losing_optimizer.append(step)
                staying.append(step)
                return
            reason = reason or need
        self.plan.reasons[step] = reason
        staying.append(step)

    def _check(self, step: Step) -> bool:
        return step.check() if self._read else step.status == "sound"

    def _pin(self, step: Step) -> str | None:
        every = self._policy.keep_every
        if step.is_best:
            return "it is the best"
        if step.is_linked_to:
            return "a link or the run's pointer leads to it"
        if step.is_unknown:
            return "it may be in a format that tensorkeep does not know"
        if step in self._protected:
            return "it is protected"
        if every and step.is_finished and step.number is not None and step.number % every == 0:
            return f"it is a multiple of {every:,}"
        return None

    def _why_needed(
        self, step: Step, staying: list[Step], count: int | None, *, of_optimizer: bool
    ) -> str | None:
        """None if `count` later steps stay, and one that is sound can take its place."""
        if count is None:
            return ""
        if reason := self._why_among_newest(step, staying, count, of_optimizer):
            return reason
        if (successor := self._successor(step, staying)) is not None:
            self.plan.relied_on.add(successor)
        elif self._check(step) or not step.is_finished:
            return f"no later step {'can be resumed' if step.has_optimizer else 'is sound'}"
        # Reading may have shown that some of those do not count.
        return self._why_among_newest(step, staying, max(count, 1), of_optimizer)

    def _why_among_newest(
        self, step: Step, staying: list[Step], count: int, of_optimizer: bool
    ) -> str | None:
        if step.is_finished and len(staying) < count:  # or keeping many would cost their square
            return "it is among the newest"
        counted = (s for s in staying if s.is_finished and (s.has_optimizer or not of_optimizer))
        if len([*islice((s for s in counted if s.supersedes(step)), count)]) == count:
            return None
        if any(each.is_finished and not each.supersedes(step) for each in staying):
            return "its name and its contents disagree with those of a later step"
        if step.is_finished:
            return "it is among the newest"
        return f"it is {step.status}, and too few finished steps follow it"

    def _successor(self, step: Step, staying: list[Step]) -> Step | None:
        def is_enough(later: Step) -> bool:
            keeps_optimizer = later.has_optimizer and later not in self.plan.losing_optimizer
            return (keeps_optimizer or not step.has_optimizer) and not later.may_lack_files_of(step)

        # Twice, since only the check tells an optimizer's file from what a shrink has left of one.
        fit = (later for later in staying if is_enough(later) and later.supersedes(step))
        return next((later for later in fit if self._check(later) and is_enough(later)), None)
