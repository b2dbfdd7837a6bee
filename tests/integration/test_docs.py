"""Each page's Python runs, top to bottom, in a process of its own, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.docs import CODE, code_of
from tests.support.http_server import http_server
from tests.support.redis_server import redis_server
from tests.support.servers import free_port

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_BY_HEAVY_TESTS = {"recipes.md", "workers.md"}
PAGES_TO_RUN = [
    page for page in PAGES if CODE.search(page.read_text()) and page.name not in RUN_BY_HEAVY_TESTS
]
RUNNER = """
import ast, asyncio, sys
code = compile(sys.stdin.read(), sys.argv[1], "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (coroutine := eval(code, {"__name__": "__main__"})) is not None:
    asyncio.run(coroutine)
"""


@pytest.fixture(scope="module")
def addresses():
    port = free_port()
    with http_server(port), redis_server() as redis:
        yield {
            "https://api.example.com": f"http://127.0.0.1:{port}",
            "redis://localhost:6379": redis.url,
        }


@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=lambda page: page.name)
def test_code_runs(page, addresses):
    code = code_of(page.read_text(), addresses)
    command = [sys.executable, "-c", RUNNER, page.name]
    result = subprocess.run(command, input=code, text=True, capture_output=True, timeout=120)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", CODE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
