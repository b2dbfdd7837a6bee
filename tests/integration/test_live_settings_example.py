"""The example in which one change reaches every worker, run as a user would."""

import re
import subprocess
import sys

import pytest

from tests.support.servers import ROOT


@pytest.mark.slow
def test_each_change_reaches_all_three_workers_and_a_bad_one_changes_nothing(tmp_path):
    command = [sys.executable, ROOT / "examples" / "live_settings.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    expected = [  # what each worker says, and whether a burst meets refusals
        ("enforce=True max_wait=0", True),
        ("enforce=False max_wait=0", False),
        ("keeps its settings: max_wait", False),
        ("enforce=True max_wait=30", False),
        ("enforce=True max_wait=0", True),
    ]
    for step, (news, refuses) in zip(output.strip().split("\n\n"), expected, strict=True):
        assert len(set(re.findall(rf"worker (\d+) {news}", step))) == 3, output
        served, refused = map(int, re.search(r"(\d+) served, (\d+) refused", step).groups())
        assert (served + refused, refused > 0) == (12, refuses), output
    assert len(set(re.findall(r"worker (\d+)", output))) == 3  # none was restarted
