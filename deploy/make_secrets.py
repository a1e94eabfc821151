"""make_secrets.py FOLDER REDIS_ADDRESS: generate the stack's secrets, and keep those that exist."""

import secrets
import sys
from pathlib import Path

SECRETS = ("api/token", "read/token", "ray/token", "grafana/password", "redis/password")


def write(path: Path, text: str) -> None:
    """Whole or not at all. Containers of other users read it, so it is the mounts that keep it private."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(text)
    draft.chmod(0o644)
    draft.replace(path)


def main(folder: Path, redis_address: str) -> None:
    for path in map(folder.joinpath, SECRETS):
        if not path.exists():
            write(path, secrets.token_hex(24))
    password = (folder / "redis/password").read_text().strip()
    write(folder / "redis/password.conf", f"requirepass {password}\n")
    write(folder / "redis/url", f"redis://:{password}@{redis_address}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
