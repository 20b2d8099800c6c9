"""The playground's static files."""

from importlib.resources import files
from urllib.parse import quote

from fastapi import APIRouter, Request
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


def is_wanted_by(request: Request) -> bool:
    """Browsers ask for HTML by name, and other clients do not."""
    return request.method == "GET" and "text/html" in request.headers.get("accept", "").lower()


@router.get("/playground")
@router.get("/playground/")
async def page(request: Request) -> Response:
    return await asset(request, "index.html")


@router.get("/playground/{name}")
async def asset(request: Request, name: str) -> Response:
    if name not in _FILES:
        raise NotFound("The playground has no such file.")
    content = _FILES[name].read_text("utf-8")
    if name == "index.html":  # The page has several addresses, so its links cannot be relative.
        content = content.replace('"/playground/', f'"{quote(request.scope.get("root_path", ""))}/playground/')
    return Response(content, media_type=_TYPES[name.rpartition(".")[2]], headers=_HEADERS)
