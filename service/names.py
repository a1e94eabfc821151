"""The names of models and streams: any text, within a length, and percent-encoded in paths."""

from typing import Annotated
from urllib.parse import unquote, unquote_to_bytes

from fastapi import Path
from pydantic import AfterValidator
from starlette.types import ASGIApp, Receive, Scope, Send

from bptt_engine.errors import DataError
from bptt_engine.tables.labels import check_stream_name
from service.problems import problem

MAX_MODEL_NAME = 200


def check_model_name(name: str) -> str:
    if not (0 < len(name) <= MAX_MODEL_NAME and name.isprintable()):
        raise DataError(f"A model's name is 1 to {MAX_MODEL_NAME} printable characters, and {name[:40]!r} is not.")
    return name


def model_from_path(segment: str) -> str:
    return check_model_name(unquote(segment))


def stream_from_path(segment: str) -> str:
    name = unquote(segment)
    check_stream_name(name)
    return name


ModelName = Annotated[str, Path(), AfterValidator(model_from_path)]
StreamName = Annotated[str, Path(description="Percent-encoded, slashes included."), AfterValidator(stream_from_path)]


class KeepEncodedSlashes:
    """Servers decode a path before it is routed, which would split a name at its slashes. This leaves those, and
    percent signs, encoded until the name is read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if b"%" in (raw_path := scope.get("raw_path") or b""):
            try:
                segments = [unquote_to_bytes(segment).decode() for segment in raw_path.split(b"/")]
            except UnicodeDecodeError:
                await problem(422, "The path is not percent-encoded UTF-8.")(scope, receive, send)
                return
            scope["path"] = "/".join(segment.replace("%", "%25").replace("/", "%2F") for segment in segments)
        await self._app(scope, receive, send)
