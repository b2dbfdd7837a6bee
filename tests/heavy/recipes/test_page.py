import re
from pathlib import Path

from .recipe import SECTIONS


def test_every_recipe_has_a_file_of_tests():
    names = [re.sub(r"\W", "_", heading.lower()) for heading in SECTIONS]
    assert [name for name in names if not Path(__file__).with_stem(f"test_{name}").exists()] == []
