"""Tells from its norms where a run went wrong."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median_low
from typing import Literal

from tensorkeep.tools.history.steps import Run
from tensorkeep.values.statistics import Statistics

_JUMP = 10  # times its size at the checkpoint before
_DRIFT = 100  # times its smallest size so far
_COLLAPSE = 1000
# These follow activations, which ordinary training takes far from their starting values.
_RUNNING_STATISTICS, _THEIR_ALLOWANCE = ("running_mean", "running_var"), 1000


@dataclass(frozen=True)
class Divergence:
    step: int
    layer: str
    kind: Literal["non-finite", "grew", "collapsed"]
    cause: str
    factor: float | None = None  # by which its norm changed


def divergences(run: Run) -> list[Divergence]:
    """The first of each layer, earliest first.

    At one step, a layer that grew is a likelier cause than the NaN of the others, which is how
    an overflow spreads. Layers with NaN stay in the order of the file.
    """
    usual = _usual_size(run)
    firsts = (next(_of_layer(name, steps, usual), None) for name, steps in run.layers.items())
    found = [each for each in firsts if each]
    return sorted(found, key=lambda each: (each.step, -(each.factor or 0)))


def _usual_size(run: Run) -> float:
    """Of one value in a weight matrix, when the run begins."""
    first = {name: steps[min(steps)].rms for name, steps in run.layers.items()}
    sizes = [size for name, size in first.items() if size and name in run.matrices]
    return median_low(sizes or [size for size in first.values() if size] or [0])


def _of_layer(name: str, steps: dict[int, Statistics], usual: float) -> Iterator[Divergence]:
    """A bias may start at zero, so growth counts only beyond the usual size of a weight."""
    allowance = _THEIR_ALLOWANCE if name.endswith(_RUNNING_STATISTICS) else 1
    ordered = sorted(steps.items())
    # A mask holds the same infinities, and the same finite values, from start to end.
    is_mask = len(steps) > 1 and len(set(steps.values())) == 1
    before = smallest = ordered[0]
    for step, now in ordered:
        if now.nans or (now.infs and not is_mask):
            yield Divergence(step, name, "non-finite", f"its values include {now.non_finite_text}")
        for (then, was), most in ((before, _JUMP), (smallest, _DRIFT)):
            if now.rms > allowance * most * max(was.rms, usual) > 0:
                cause = f"its norm grew from {was.norm:.4g} at step {then} to {now.norm:.4g}"
                yield Divergence(step, name, "grew", cause, now.rms / (was.rms or usual))
        then, was = before
        if now.finite > 1 and now.rms * _COLLAPSE * allowance < was.rms:
            cause = f"its norm fell from {was.norm:.4g} at step {then} to {now.norm:.4g}"
            yield Divergence(step, name, "collapsed", cause, now.rms / was.rms)
        before = (step, now)
        smallest = min(smallest, before, key=lambda pair: pair[1].rms)
