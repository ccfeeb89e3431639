"""Prints pip constraints that pin each dependency to its floor in pyproject.toml."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, floor = requirement.split(">=")
    print(f"{name}=={floor}")
