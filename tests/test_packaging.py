"""The entry points of pyproject.toml resolve."""

import pkgutil
import tomllib
from pathlib import Path


def test_the_console_script_resolves_to_a_function():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert callable(pkgutil.resolve_name(project["scripts"]["bidsmvpa"]))
