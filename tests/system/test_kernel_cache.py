"""The cache of compiled kernels, on a small copy of the engine and in fresh processes."""

import ast
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bptt_engine import kernel_cache
from tests.support.containers import read_only
from tests.support.service import environment

MODULES = {
    "__init__.py": "",
    "far/__init__.py": "",
    "far/limits.py": "STEP = 1\n",
    "far/steps.py": "from bptt_engine.far import (\n    limits,\n)\n\nSTEP = limits.STEP\n",
    "near/__init__.py": "",
    "near/unrelated.py": "",
    "near/loops.py": "from bptt_engine.far.steps import STEP\nfrom bptt_engine.jit import inner, kernel\n\n"
    "@inner\ndef add(value, step):\n    return value + step\n\n"
    "@kernel\ndef advance(value):\n    return add(add(value, 0), STEP)\n",
}
PROGRAM = "from bptt_engine.near.loops import advance; print(advance(10), len(advance.stats.cache_misses))"


@pytest.fixture
def package(tmp_path):
    package = tmp_path / "installed/bptt_engine"
    for name, text in MODULES.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text)
    for name in ("jit.py", "kernel_cache.py"):
        shutil.copy(kernel_cache.PACKAGE / name, package)
    return package


def result_and_compilations(package, prefix=(), **env):
    command = [*prefix, sys.executable, "-B", "-c", PROGRAM]
    done = subprocess.run(command, cwd=package.parent, env=environment(**env), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return tuple(map(int, done.stdout.split()))


def test_a_kernel_is_compiled_again_when_what_it_imports_changes_and_only_then(package):
    with ThreadPoolExecutor() as pool:  # Of two that start together, one compiles.
        assert sorted(pool.map(result_and_compilations, [package] * 2)) == [(11, 0), (11, 1)]
    (package / "near/unrelated.py").write_text("OTHER = 2\n")
    assert result_and_compilations(package) == (11, 0)
    (package / "far/limits.py").write_text("STEP = 5\n")
    assert result_and_compilations(package) == (15, 1)


def test_a_read_only_cache_is_read_and_what_it_lacks_goes_to_the_users(package, tmp_path):
    home = tmp_path / "cache"
    home.mkdir()
    assert result_and_compilations(package, read_only(), XDG_CACHE_HOME=home) == (11, 1)
    assert result_and_compilations(package, read_only(home), XDG_CACHE_HOME=home) == (11, 1)
    assert result_and_compilations(package, read_only(), XDG_CACHE_HOME=home) == (11, 0)
    assert result_and_compilations(package) == (11, 1)
    assert result_and_compilations(package, read_only()) == (11, 0)


def test_every_import_within_the_engine_is_followed():
    for source in kernel_cache.PACKAGE.rglob("*.py"):
        imports = [node for node in ast.parse(source.read_text()).body if isinstance(node, ast.ImportFrom)]
        assert not any(node.level for node in imports), f"{source} has a relative import"
        own = [node for node in imports if node.module.startswith("bptt_engine")]
        names = {f"{node.module}.{alias.name}" for node in own for alias in node.names}
        assert set(map(kernel_cache._home_of, names)) <= kernel_cache._imported_by(source)
