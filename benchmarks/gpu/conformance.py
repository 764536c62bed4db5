"""A worker that runs the tests marked `cuda`, sharing them with the other workers. Arguments go to pytest."""

import random
import sys
from typing import Any

import board
import pytest


class Share:
    def __init__(self) -> None:
        self.outcome: dict[str, Any] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed and not self.outcome:
            self.outcome = {"outcome": report.outcome, "error": report.longreprtext[-3000:]}

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        def run(item: pytest.Item) -> dict[str, Any]:
            self.outcome = {}
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
            return self.outcome

        self.collected = not session.testsfailed
        # If time runs out, what has run is then the core of the suite and a fair sample of the rest.
        items = random.Random(0).sample(session.items, len(session.items))
        for item in sorted(items, key=lambda item: item.get_closest_marker("large") is not None):
            board.attempt(item.nodeid, lambda item=item: run(item))
        return True


if __name__ == "__main__":
    share = Share()
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler", "-m", "cuda"]
    status = pytest.main([*options, *sys.argv[1:]], plugins=[share])
    sys.exit(status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or not share.collected)
