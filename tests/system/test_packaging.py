import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
PARTS_OF_OTHERS = {"starlette", "pydantic_core"}  # FastAPI and pydantic choose their versions.


def normal(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_library_that_loads_with_a_module_is_declared():
    imported = set()
    for source in (source for package in PACKAGES for source in (ROOT / package).rglob("*.py")):
        for node in ast.parse(source.read_text()).body:
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    declared, providers = set(map(normal, PROJECT["project"]["dependencies"])), packages_distributions()
    libraries = imported - sys.stdlib_module_names - set(PACKAGES) - PARTS_OF_OTHERS
    assert libraries and [name for name in libraries if not declared & set(map(normal, providers[name]))] == []
