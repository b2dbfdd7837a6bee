import subprocess
import sys

import pytest

from tests.support.servers import ROOT


def soak(*arguments):
    command = [sys.executable, "-m", "tests.support.soak", "--seed", "1", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


# Not marked slow, since what a cancellation leaves behind depends on the dependencies' versions.
def test_short_soak_leaves_nothing_behind():
    result = soak("--seconds", "9", "--deadline", "270")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("deadline", ["0.1", "3"], ids=["server starting", "under way"])
def test_soak_that_outlasts_its_deadline_fails_and_shows_where_it_stood(deadline):
    # A server left behind would hold the pipes open, and this would never return.
    result = soak("--seconds", "600", "--deadline", deadline)
    assert result.returncode == 1
    assert "passed its deadline" in result.stderr
    assert "most recent call first" in result.stderr
