import json
from dataclasses import dataclass

import pytest

from tensorkeep.core.report import Line, Report, share_text, size_text


@dataclass(frozen=True, repr=False)
class Example(Report):
    gaps: dict
    _name: str

    def _lines(self):
        yield Line("title", "heading")
        yield self._name


def test_a_report_is_strict_json_and_harmless_text():
    report = Example({"a": (float("nan"), 1.5), 2: float("-inf")}, "x\x1b[2J\ny")
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data == {"gaps": {"a": ["nan", 1.5], "2": "-inf"}}
    assert str(report) == repr(report) == "title\nx\\x1b[2J\\ny"


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [(999, "999 B"), (9_996, "10.0 KB"), (999_499, "999 KB"), (999_500, "1.00 MB")],
)
def test_sizes_keep_three_digits_at_every_edge(nbytes, text):
    assert size_text(nbytes) == text


def test_a_share_is_all_or_nothing_only_if_it_is():
    shares = [share_text(part, 10**6) for part in (0, 1, 250_000, 10**6 - 1, 10**6)]
    assert shares == ["0%", "<0.1%", "25.0%", ">99.9%", "100%"]
