"""What the name of a step says: its place in a series, and which series that is."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tensorkeep.sharded.step_words import EPOCH_WORDS, STEP_WORDS

# With Composer's short forms. Among the files of one step, "ep" is an expert-parallel rank.
_EPOCH = rf"{EPOCH_WORDS}|ep"
_STEP = rf"{STEP_WORDS}|ba"
_SAVE = r"checkpoint|ckpt|chkpt|snapshot"
_NUMBERS = r"\d{1,18}(?:[-_]\d{1,18})*(?!\.?\d|e-\d)"
# `max_steps=1000` and `epochs3` are settings of a run, and no positions in it.
_LABELLED = re.compile(
    rf"(?<![a-z])(?<!max_)(?<!num_)(?<!total_)(?<!warmup_)(?<!lr_)(?<!decay_)(?<!accum_)"
    rf"(?:(?P<epoch>{_EPOCH})|(?P<step>{_STEP})|{_SAVE})[-_=.]?(?P<numbers>{_NUMBERS})"
)
# These tell apart files that were written side by side, and not one after another.
_SETTINGS = "seed rank fold run trial version exp shard part stage layer of lr bs size".split()  # noqa: SIM905
_TRAILING = re.compile(
    "".join(f"(?<!{word}[-_.])" for word in _SETTINGS)
    + rf"(?<![^-_.])(?<!\d\.)(?<!\de-)(?P<numbers>{_NUMBERS})"
    + r"(?=(_steps|[-_]\d+\.\d+)?(\.[a-z]\w*)*$)"
)
_FRACTION = r"(?:-?\d+\.\d+(?:e[-+]?\d+)?|nan|inf)"
_METRIC = re.compile(
    r"((?:loss|acc|accuracy|score|metric|reward|val|err|error|auc|map|iou|dice|ppl|perplexity|bleu"
    rf"|wer|cer|psnr|ssim|fid|mae|mse|rmse|f1|top)\d{{0,2}}[-_=]|(?:loss|acc)|#[-_]){_FRACTION}"
)
_ROLE = re.compile(r"(?<![a-z])(best|last|latest|final)(?![a-z])")
# One run may use several of these words, as in checkpoint.pth beside checkpoint0099.pth.
_COMMON = re.compile(
    rf"(?<![a-z])({_EPOCH}|{_STEP}|{_SAVE}|checkpoints|global|model|weights|state|recovery|backup"
    r"|best|last|latest|final|te?mp|bak|old|prev|pth?|tar|bin|pkl|safetensors)(?![a-z])|[-_.=#]"
)
_Ordered = TypeVar("_Ordered", int, tuple[int, ...])


class StepName(NamedTuple):
    pattern: str  # with a `#` for all that changes from one step of a series to the next
    counters: tuple[int, ...]  # the epoch before the step
    is_labelled: bool  # whether a word such as "step" says what the numbers count
    role: str | None  # such as "best" or "last", which a run gives to a step beside its series

    @classmethod
    @lru_cache(maxsize=1 << 12)
    def of(cls, name: str) -> StepName:
        # A Checkpointer's series may go on as files where it began as folders.
        name = name.lower().removesuffix(".pt")
        labelled = list(_LABELLED.finditer(name))
        found = labelled or list(_TRAILING.finditer(name))
        pattern = name
        for match in reversed(found):
            pattern = f"{pattern[: match.start('numbers')]}#{pattern[match.end() :]}"
        if labelled:
            found.sort(key=lambda match: (not match["epoch"], bool(match["step"])))
        counters = (int(number) for each in found for number in re.split("[-_]", each["numbers"]))
        role = _ROLE.search(name)
        return cls(_METRIC.sub(r"\1#", pattern), tuple(counters), bool(labelled), role and role[1])

    def without_metric(self, metric: str) -> StepName:
        """A step may record that the value in "epoch=1-spearman=0.81" is no setting of a sweep."""
        value = rf"(?<![a-z])({re.escape(metric.lower())}=)(?:{_FRACTION}|-?\d+)"
        return self._replace(pattern=re.sub(value, r"\1#", self.pattern))

    @property
    def number(self) -> int | None:
        return self.counters[-1] if self.counters else None

    @property
    def stem(self) -> str:
        """What may tell its run from another in the same folder."""
        return _COMMON.sub("", self.pattern)

    @property
    def is_bare(self) -> bool:
        """Whether it is only a number, or a word such as "last"."""
        return bool(self.counters or self.role) and not self.stem

    def compare(self, other: StepName) -> int | None:
        """Negative if it is earlier than `other`. None if their names do not tell."""
        own, theirs = self.counters, other.counters
        if not own or len(own) != len(theirs) or self.pattern != other.pattern:
            return None
        orders = {compare(*pair) for pair in zip(own, theirs, strict=True)}
        # In model_2_500, the 2 may be an epoch, or as well a seed.
        if not self.is_labelled and (len(orders - {0}) > 1 or own[-1] == theirs[-1]):
            return None
        return compare(own, theirs)


def compare(a: _Ordered, b: _Ordered) -> int:
    return (a > b) - (a < b)


def in_natural_order(name: str) -> list[str]:
    """A sort key that puts step-9 before step-10."""
    return [part.zfill(30) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
