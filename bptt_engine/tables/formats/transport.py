"""What wraps a table on its way here: a media type, gzip, and a character encoding."""

import zlib
from functools import lru_cache

import chardet

from bptt_engine.errors import DataError, UnknownFormatError
from bptt_engine.tables.table import check_bytes
from bptt_engine.tables.words import shown

GZIP_MAGIC = b"\x1f\x8b"
# One Windows code page, so that each chunk of a file gets the same one.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_FORMATS = {
    "json": ("application/json", "text/json"),
    "ndjson": ("application/x-ndjson", "application/ndjson", "application/jsonl", "application/x-jsonlines"),
    "csv": ("text/csv", "application/csv", "text/tab-separated-values"),
    "arrow": ("application/vnd.apache.arrow.stream", "application/vnd.apache.arrow.file"),
    "parquet": ("application/vnd.apache.parquet", "application/x-parquet", "application/parquet"),
}
_INFLATE_STEP = 1 << 16


@lru_cache(maxsize=64)
def media_format(content_type: str) -> tuple[str, str | None]:
    """The format that a Content-Type names, and its charset."""
    media_type, *parameters = (part.strip() for part in content_type.lower().split(";"))
    charset = next((part[8:].strip('"') for part in parameters if part.startswith("charset=")), None)
    for name, media_types in _FORMATS.items():
        if media_type in media_types:
            return name, charset
    raise UnknownFormatError(
        f"{f'Content-Type {shown(media_type)} is not read' if media_type else 'The request has no Content-Type'}. "
        "Add the header for the body, with curl as -H 'Content-Type: text/csv' or -H 'Content-Type: application/json'. "
        f"Also read: {', '.join(_FORMATS[name][0] for name in ('ndjson', 'arrow', 'parquet'))}."
    )


class Inflater:
    """Undoes gzip piece by piece, across the members of joined files. Plain bytes pass as they are."""

    def __init__(self, encoding: str | None, max_bytes: int) -> None:
        encoding = (encoding or "identity").strip().lower()
        if encoding not in ("identity", "gzip", "x-gzip"):
            raise UnknownFormatError(
                f"Content-Encoding {shown(encoding)} is not read. Send the body plain or with gzip."
            )
        self._is_gzipped = None if encoding == "identity" else True
        self._max_bytes = max_bytes
        self._member: zlib._Decompress | None = None

    def inflate(self, data: bytes, *, final: bool) -> bytes:
        if self._is_gzipped is None and data:
            # A `.gz` file is often posted with no Content-Encoding, and no table begins as it does.
            self._is_gzipped = data.startswith(GZIP_MAGIC)
        if not self._is_gzipped:
            check_bytes(len(data), self._max_bytes)
            return data
        pieces, size = [], 0
        # In short steps, since zlib copies all the input that is left at the end of each member.
        for start in range(0, len(data), _INFLATE_STEP):
            rest = data[start : start + _INFLATE_STEP]
            while rest:
                member = self._member or zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
                try:
                    pieces.append(member.decompress(rest, self._max_bytes - size + 1))
                except zlib.error as error:
                    raise DataError(f"The body is not valid gzip ({error}). Compress it again.") from None
                check_bytes(size := size + len(pieces[-1]), self._max_bytes)
                rest, self._member = member.unused_data, None if member.eof else member
        if final and self._member:
            raise DataError("The gzip data is cut short. Send the whole file.")
        return b"".join(pieces)


def to_text(body: bytes, charset: str | None) -> str:
    encoding = charset or chardet.detect(body, max_bytes=len(body) or 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        # chardet names no encoding for text with a terminal's colour codes.
        return body.decode(encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}")
    except (ValueError, LookupError):
        raise DataError(
            f"The body is not text{f' in {shown(charset)}' if charset else ''}. Save it as UTF-8, or give the "
            "Content-Type of what it is; `bptt send` reads workbooks."
        ) from None
