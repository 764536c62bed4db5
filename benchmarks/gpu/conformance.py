"""A worker that runs the tests marked `cuda`, sharing them with the other workers. Arguments go to pytest."""

import os
import random
import sys
import time
from typing import Any

import board
import pytest


def _is_large(item: pytest.Item) -> bool:
    return item.get_closest_marker("large") is not None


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
        board.announce(len(session.items))
        # Nearly every test compiles kernels of its own, so of the large ones a fair sample may have to do.
        last_start = float(os.environ.get("POLYHEAD_LAST_START", "inf"))
        for item in sorted(random.Random(0).sample(session.items, len(session.items)), key=_is_large):
            if _is_large(item) and time.time() > last_start:
                break
            board.attempt(item.nodeid, lambda item=item: run(item))
        return True


if __name__ == "__main__":
    share = Share()
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:faulthandler", "-m", "cuda"]
    status = pytest.main([*options, *sys.argv[1:]], plugins=[share])
    sys.exit(status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) or not share.collected)
