"""The playground's static files."""

from importlib.resources import files

from fastapi import APIRouter
from starlette.responses import Response

from serve_app.errors import NotFound

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_FILES = {file.name: file for file in files("serve_app.playground").iterdir() if file.name.rpartition(".")[2] in _TYPES}
# Nothing is loaded from elsewhere, and no script runs but our own files.
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


@router.get("/playground")
@router.get("/playground/")
async def page() -> Response:
    return await asset("index.html")


@router.get("/playground/{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise NotFound("The playground has no such file.")
    return Response(_FILES[name].read_bytes(), media_type=_TYPES[name.rpartition(".")[2]], headers=_HEADERS)
