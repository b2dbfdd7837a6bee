import subprocess
import sys

import pytest

from tests.support.servers import ROOT


def run(example, directory):
    command = [sys.executable, ROOT / "examples" / example]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.slow
def test_crawler_finishes_the_healthy_sites_while_the_others_hang(tmp_path):
    printed = run("crawler.py", tmp_path)
    assert "975 pages from 195 healthy sites" in printed
    assert "500 requests to 5 hung sites are still unanswered" in printed
    assert "505 pages from those" in printed
    assert " s from sites with a Crawl-delay" in printed and "15 pages in" in printed
