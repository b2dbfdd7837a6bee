import re

from tests.support.servers import ROOT


def test_no_test_imports_from_the_benchmarks():
    imports = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    assert [path for path in ROOT.glob("tests/**/*.py") if imports.search(path.read_text())] == []
