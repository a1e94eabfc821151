"""Tidy Redis's files after a crash, where Redis itself would not. Nothing that it acknowledged is touched."""

import os
import re
from pathlib import Path
from typing import BinaryIO

END_OF_TRANSACTION = b"*1\r\n$4\r\nEXEC\r\n"
LONGEST_HEADER_BYTES = 32
LINE_BREAK = b"\r\n"


def tidy_after_crash(files: Path) -> None:
    for abandoned in files.glob("temp-rewriteaof-*.aof"):
        abandoned.unlink()
    if journal := _newest_journal(files / "appendonlydir"):
        trim_zero_tail(journal)
        trim_torn_command(journal)


def _newest_journal(folder: Path) -> Path | None:
    """Only that can have been cut short by a crash. A file that the manifest does not list is not in use."""
    try:
        manifest = (folder / "appendonly.aof.manifest").read_text(errors="replace")
    except FileNotFoundError:
        return None
    names = re.findall(r"^file (\S+) seq \d+ type i", manifest, re.MULTILINE)
    return folder / names[-1] if names and (folder / names[-1]).exists() else None


def trim_zero_tail(journal: Path, block_bytes: int = 2**20) -> None:
    """Cut off the zeros that a power cut can leave where a write was under way.

    Redis refuses to start on them. Whole commands end in a line break, so none is cut.
    """
    with journal.open("r+b") as file:
        size = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(0, end - block_bytes))
            end = start + len(file.read(end - start).rstrip(b"\0"))
            if end > start:
                break
        if end < size:
            file.truncate(end)


def trim_torn_command(journal: Path) -> None:
    """Cut off a half-written last command, after which Redis drops the rest of its transaction.

    If Redis finds the torn command itself, it cuts only that and appends to the open transaction. The start after the
    next then applies half a commit.
    """
    with journal.open("r+b") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - len(END_OF_TRANSACTION)))
        if file.read() == END_OF_TRANSACTION:
            return
        whole = file.seek(0)  # From the front, since values may look like commands.
        try:
            while whole < size:
                _skip_command(file, size)
                whole = file.tell()
        except EOFError:
            file.truncate(whole)
        except ValueError:
            pass  # No crash does such damage. Redis refuses to start, and says how to mend it.


def _skip_command(file: BinaryIO, size: int) -> None:
    for _ in range(_read_count(file, b"*")):
        if file.seek(_read_count(file, b"$") + len(LINE_BREAK), os.SEEK_CUR) > size:
            raise EOFError


def _read_count(file: BinaryIO, mark: bytes) -> int:
    line = file.readline(LONGEST_HEADER_BYTES)
    if line.startswith(mark) and line.endswith(LINE_BREAK) and line[1:-2].isdigit():
        return int(line[1:-2])
    if re.fullmatch(rb"(%b\d*\r?)?" % re.escape(mark), line) and not file.read(1):
        raise EOFError
    raise ValueError(line)
