from collections import Counter

import pytest
from hypothesis import HealthCheck, settings

from tests.servers import s3, seaweed, web  # noqa: F401

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    """Add up what tests counted with `record_property`, as CONTRIBUTING.md describes."""
    totals = Counter()
    for report in terminalreporter.stats.get("passed", []):
        for name, count in report.user_properties:
            totals[name] += count
    for name, count in totals.items():
        terminalreporter.write_line(f"{name}: {count:,}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep on one worker the tests that share something costly to start."""
    for item in items:
        group = "seaweed" if "seaweed" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
