import json

import pytest

from tests.reliability.bombs import BOMBS, ENTRY_POINTS
from tests.support import needs_linux, run_python

PAST_A_LIMIT = {
    "load": ["deep lists", "shared tuples as a key", "colliding keys", "deflated storage", "gzip"],
    "open": ["long paths", "shared state", "deflated objects", "many sets", "many members"],
    "convert": ["stride 0"],
}


@needs_linux
@pytest.mark.parametrize(
    "entry_points",
    [["load", "open"], pytest.param(list(ENTRY_POINTS), marks=pytest.mark.slow)],
    ids=["reading", "all"],
)
def test_small_files_cost_little_under_a_memory_cap(entry_points, record_property):
    code = "import sys; from tests.reliability import bombs; bombs.main(sys.argv[1:])"
    lines = map(json.loads, run_python(code, *entry_points).splitlines())
    outcomes = {(name, entry_point): outcome for name, entry_point, outcome, _ in lines}
    assert len(outcomes) == len(BOMBS) * len(entry_points)
    assert not {key: outcome for key, outcome in outcomes.items() if "unexpected" in outcome}
    for entry_point in entry_points:
        for name in PAST_A_LIMIT.get(entry_point, ()):
            assert outcomes[name, entry_point] == "LimitError", name
    record_property("attempts on hostile sizes", len(outcomes))
