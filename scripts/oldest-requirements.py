"""Print each dependency that pyproject.toml gives a lower bound, pinned at that bound."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
for requirements in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in requirements:
        if ">=" in requirement:
            print(requirement.replace(">=", "=="))
