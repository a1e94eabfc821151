"""Lists that come a page at a time."""

from typing import Annotated, Any

from fastapi import Query

from service.bodies import Json

Cursor = Annotated[int, Query(ge=0, le=2**31, description="The last page's `next_cursor`.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
Search = Annotated[str, Query(max_length=1024, description="Part of a name, in any case.")]


def page(name: str, items: list[Any], cursor: int, limit: int, total: int) -> Json:
    return Json({name: items, "total": total, "next_cursor": cursor + limit if cursor + limit < total else None})
