"""Where compiled kernels are kept, and what makes them out of date.

Numba's own cache notices edits to a function's file only, and needs a writable folder even to read. This extends
its classes, which is why numba is held to one minor version.
"""

import ast
import contextlib
import hashlib
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba.core import caching, config

PACKAGE = Path(__file__).parent
MOST_WAIT_SECONDS = 120
# Cheaper by far than parsing whole files, which every start would pay for.
_IMPORT = re.compile(rf"^(?:from|import) {PACKAGE.name}\b[^(\n]*(?:\([^)]*\))?", re.MULTILINE)


@cache
def revision(path: Path) -> str:
    """A digest of a module, or of a folder's modules, and of all that they import from this package.

    Numba compiles the helpers and constants that a kernel uses into it, wherever they are defined.
    """
    sources = set(path.glob("*.py")) if path.is_dir() else {path}
    unread = list(sources)
    while unread:
        found = _imported_by(unread.pop()) - sources
        sources |= found
        unread += found
    return hashlib.sha256(b"".join(sorted(map(_digest, sources)))).hexdigest()[:10]


@cache
def _digest(source: Path) -> bytes:
    return hashlib.sha256(source.read_bytes()).digest()


@cache
def _imported_by(source: Path) -> set[Path]:
    names: list[str] = []
    for statement in ast.parse("\n".join(_IMPORT.findall(source.read_text(encoding="utf-8")))).body:
        if isinstance(statement, ast.ImportFrom):
            names += [f"{statement.module}.{alias.name}" for alias in statement.names]
        elif isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
    return set(map(_home_of, names))


@cache
def _home_of(name: str) -> Path:
    """The file of a dotted name, which is a module's or that of something in one."""
    path = PACKAGE.parent.joinpath(*name.split("."))
    for source in (path / "__init__.py", path.with_suffix(".py")):
        if source.is_file():
            return source
    return _home_of(name.rpartition(".")[0])


class _Locator(caching.InTreeCacheLocator):
    def ensure_cache_path(self) -> None:
        """Left to `_Folders`, as it saves."""


class _Serializer(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)  # type: ignore[assignment]


class _Folders:
    """One function's files. They are read from any of the folders, and saved in the first that takes them, if any."""

    def __init__(self, folders: list[str], name: str, stamp: Any) -> None:
        self._name = name
        self._files = {folder: caching.IndexDataCacheFile(folder, name, stamp) for folder in folders}

    def claim(self, claims: contextlib.ExitStack) -> None:
        """Wait while another process compiles this function, and keep others waiting until `claims` is closed."""
        from filelock import FileLock  # It takes a while, and a start from the cache does not need it.

        for folder in self._files:
            with contextlib.suppress(OSError):
                claims.enter_context(FileLock(Path(folder, f"{self._name}.lock"), timeout=MOST_WAIT_SECONDS))
                return

    def load(self, key: Any) -> Any:
        for files in self._files.values():
            with contextlib.suppress(OSError):
                if (data := files.load(key)) is not None:
                    return data
        return None

    def save(self, key: Any, data: Any) -> None:
        for folder, files in self._files.items():
            with contextlib.suppress(OSError):
                Path(folder).mkdir(parents=True, exist_ok=True)
                files.save(key, data)
                return


class KernelCache(caching.FunctionCache):
    """In `NUMBA_CACHE_DIR` or else beside the source, either of which may be read-only; then in the user's cache."""

    _impl_class = _Serializer

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        named = config.CACHE_DIR  # type: ignore[attr-defined]
        first = caching.UserProvidedCacheLocator if named else caching.InTreeCacheLocator
        locators = [kind(function, function.__code__.co_filename) for kind in (first, caching.UserWideCacheLocator)]
        # Without a home, the user's cache would be a folder named `~` in the working directory.
        folders = [folder for locator in locators if not (folder := locator.get_cache_path()).startswith("~")]
        self._cache_file = _Folders(folders, self._impl.filename_base, locators[0].get_source_stamp())
        self.claims = contextlib.ExitStack()
        """Enter this around a compilation."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Processes that start together share out the kernels, where each would otherwise compile them all."""
        if (found := super().load_overload(sig, target_context)) is not None:
            return found
        self._cache_file.claim(self.claims)
        return super().load_overload(sig, target_context)
