"""The dashboard and the API reference: one page of static files, which asks the API for all that it shows."""

from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

OWN_FILES = Path(__file__).parent / "static"
LIBRARY_FILES = {
    "plotly.min.js": ("plotly", "plotly/package_data"),
    "swagger-ui-bundle.js": ("fastapi-offline", "fastapi_offline/static"),
    "swagger-ui.css": ("fastapi-offline", "fastapi_offline/static"),
}
HEADERS = {
    # Both libraries write inline styles. No script runs but the files', and nothing leaves this origin.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

router = APIRouter(include_in_schema=False)

_servers = dict.fromkeys((path.name for path in OWN_FILES.iterdir()), StaticFiles(directory=OWN_FILES)) | {
    name: StaticFiles(directory=str(distribution(package).locate_file(folder)))
    for name, (package, folder) in LIBRARY_FILES.items()
}


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
async def static_file(name: str, request: Request) -> Response:
    if name not in _servers:
        raise HTTPException(404)
    response = await _servers[name].get_response(name, request.scope)
    response.headers.update(HEADERS)
    return response


@router.api_route("/", methods=["GET", "HEAD"])
@router.api_route("/docs", methods=["GET", "HEAD"])
async def dashboard(request: Request) -> Response:
    return await static_file("index.html", request)
