"""A real Redis or Valkey on a private socket, set up so that no acknowledged write is lost."""

import asyncio
import logging
import re
import shutil
import subprocess
from pathlib import Path

from platformdirs import user_cache_path

from workers.journal import tidy_after_crash
from workers.redis_requirements import DURABLE, OLDEST_MAJOR_VERSION
from workers.supervisor import Part, StartError

log = logging.getLogger(__name__)

VALKEY_VERSION = "9.1.0"
FULL_DISK_BYTES = 16 * 2**20  # Redis takes back the write that failed, which frees a little.
OPTIONS = {
    "port": "0",
    "unixsocketperm": "600",
    "save": "",
    **DURABLE,
    # Commits of 10 MB several times a second would pass the default of 64 MB, and fork, every two seconds.
    "auto-aof-rewrite-min-size": "512mb",
    # Plain commands open in every Redis and Valkey; their binary dumps do not open in each other.
    "aof-use-rdb-preamble": "no",
    "loglevel": "warning",
}


def socket_url(run_folder: Path) -> str:
    return f"unix://{run_folder}/redis.sock"


def redis_part(files: Path, lock: int, run_folder: Path, max_bytes: int) -> Part:
    log_file = run_folder / "redis.log"
    options = OPTIONS | {
        "unixsocket": socket_url(run_folder).removeprefix("unix://"),
        "logfile": str(log_file),
        "maxmemory": str(max_bytes),
    }

    def prepare() -> None:
        log_file.write_bytes(b"")
        tidy_after_crash(files)

    def last_words() -> str:
        if shutil.disk_usage(files).free < FULL_DISK_BYTES:
            return f"the disk of {files.parent} is full; all that was acknowledged is kept, so free some space"
        messages = [line.partition(" # ")[2] for line in log_file.read_text(errors="replace").splitlines()]
        return " ".join(message for message in messages[-2:] if not message.startswith(("WARNING", "Server init")))

    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    return Part("Redis", [find_server(), *flags], files, inherits=[lock], prepare=prepare, last_words=last_words)


def find_server() -> str:
    for name in ("redis-server", "valkey-server"):
        if path := shutil.which(name):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True, check=False).stdout
            if (version := re.search(r"v=(\d+)\.", banner)) and int(version[1]) >= OLDEST_MAJOR_VERSION:
                return str(Path(path).absolute())
    return str(_cached_valkey())


def _cached_valkey() -> Path:
    from filelock import FileLock

    cache = user_cache_path("bptt", ensure_exists=True)
    prefix = cache / f"valkey-{VALKEY_VERSION}"
    installed = prefix / ".installed"
    with FileLock(cache / "valkey.lock"):
        if not installed.exists():
            log.info("No Redis 7 or later is on PATH; installing Valkey from conda-forge into %s, once.", prefix)
            try:
                asyncio.run(install_from_conda_forge(f"valkey-server =={VALKEY_VERSION}", prefix))
            except Exception as error:  # py-rattler's errors share no base class.
                cause = " ".join(str(error).split())[:200]
                raise StartError(
                    f"Cannot install Valkey ({cause}). Install redis-server 7 or later, or pass --redis-url."
                ) from None
            installed.touch()
    return prefix / "bin" / "valkey-server"


async def install_from_conda_forge(package: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], [package], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=False)
