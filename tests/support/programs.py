"""The programs that tests run. `python -m tests.support.programs` gets those that are missing, without root."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from shlex import join, quote

from filelock import FileLock
from platformdirs import user_cache_path

from tests.support.processes import run
from workers.embedded_redis import find_server, install_from_conda_forge
from workers.supervisor import StartError

FOLDER = user_cache_path("bptt") / "test-programs"
LINKS = FOLDER / "bin"
FROM_CONDA_FORGE = {
    "bwrap": "bubblewrap",
    "curl": "curl",
    "docker-compose": "docker-compose 5.*",
    "nginx": "nginx 1.*",
    "openssl": "openssl 3.*",
    "prometheus": "prometheus 2.*",
    "strace": "strace",
    "wget": "wget",
}
# conda-forge has no build of these. Each one's package, and its file in that.
FROM_DEBIAN = {
    "chromium": ("chromium", "usr/lib/chromium/chromium"),
    "ip": ("iproute2", "bin/ip"),
    "nft": ("nftables", "usr/sbin/nft"),
    "prometheus-alertmanager": ("prometheus-alertmanager", "usr/bin/prometheus-alertmanager"),
    "promtool": ("prometheus", "usr/bin/promtool"),
}


def put_on_path():
    """Links come first, as one may stand in for a Redis that is too old. A user's PATH often lacks the last two."""
    os.environ["PATH"] = os.pathsep.join([str(LINKS), os.environ["PATH"], "/usr/sbin", "/sbin"])


def link(name, target):
    (LINKS / name).unlink(missing_ok=True)
    (LINKS / name).symlink_to(target)


def get_redis():
    """The server that `bptt serve` would run."""
    server = Path(find_server())
    if str(server) != shutil.which("redis-server"):
        link("redis-server", server)
        for tool in ("cli", "check-aof"):
            link(f"redis-{tool}", server.with_name(server.name.replace("server", tool)))


def get_from_conda_forge(program):
    """A prefix for each, so that one which this platform lacks does not hold back the others."""
    prefix = FOLDER / program
    asyncio.run(install_from_conda_forge(FROM_CONDA_FORGE[program], prefix))
    link(program, shutil.which(program, path=f"{prefix}/sbin{os.pathsep}{prefix}/bin"))


def get_from_debian(program):
    """Unpack the package and those of its dependencies that this machine lacks. Apt needs no root to download."""
    package, file = FROM_DEBIAN[program]
    prefix = FOLDER / program
    with tempfile.TemporaryDirectory() as state:
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={state}", f"-oDir::Cache={state}", "-oDebug::NoLocking=1"]
        (Path(state) / "archives/partial").mkdir(parents=True)
        with contextlib.suppress(subprocess.CalledProcessError):  # One source that is broken need not matter.
            run(*apt, "update")
        run(*apt, "install", "--download-only", "--reinstall", "--no-install-recommends", package)
        for archive in Path(state).glob("archives/*.deb"):
            run("dpkg", "--extract", archive, prefix)
    folders = [*prefix.glob("**/lib/*-linux-gnu*"), *prefix.glob("usr/lib/*/pulseaudio")]
    libraries = os.pathsep.join(map(str, folders))
    fonts = prefix / "usr/share"  # Fontconfig looks in the data folder, and a browser without a font crashes.
    variables = f"LD_LIBRARY_PATH={quote(libraries)} XDG_DATA_HOME={quote(str(fonts))}"
    if (prefix / "etc/fonts").exists():
        variables += f" FONTCONFIG_PATH={quote(str(prefix / 'etc/fonts'))}"
    command = [prefix / file]
    if program == "prometheus-alertmanager":  # It reads its templates from a fixed path.
        command[:0] = "bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--bind", prefix / "usr/share", "/usr/share"
    launcher = prefix / "launch"
    launcher.write_text(f'#!/bin/sh\n{variables} exec {join(map(str, command))} "$@"\n')
    launcher.chmod(0o755)
    run(launcher, "-V" if program == "ip" else "--version")
    link(program, launcher)


def main():
    put_on_path()
    LINKS.mkdir(parents=True, exist_ok=True)
    sources = dict.fromkeys(FROM_CONDA_FORGE, get_from_conda_forge) | dict.fromkeys(FROM_DEBIAN, get_from_debian)
    with FileLock(FOLDER / "lock"):
        try:
            get_redis()
        except StartError as error:
            sys.exit(f"Most tests need a Redis. {error}")
        for program, get in sources.items():
            if not shutil.which(program):
                print(f"Installing {program} into {FOLDER}.", flush=True)
                try:
                    get(program)
                except Exception as error:  # py-rattler's errors share no base class.
                    cause = getattr(error, "stderr", None) or error
                    print(f"Tests that need {program} will be skipped until it is on PATH: {cause}")


if __name__ == "__main__":
    main()
