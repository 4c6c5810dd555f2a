"""Print pip constraints that hold each requirement of pyproject.toml to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for extra in project["optional-dependencies"].values() for each in extra]
for requirement in project["dependencies"] + extras:
    if bound := re.match(r"([\w.-]+).*>=\s*([\w.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
    elif requirement in project["dependencies"]:
        raise SystemExit(f"{requirement} has no lower bound")
