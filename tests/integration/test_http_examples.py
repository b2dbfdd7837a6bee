import re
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


def test_llm_batch_answers_every_prompt_with_few_refusals(tmp_path):
    printed = run("llm_batch.py", tmp_path)
    assert "1000 of 1000 prompts answered" in printed
    assert int(re.search(r"(\d+) requests refused", printed)[1]) < 150
