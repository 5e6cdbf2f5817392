"""The console's files. They hold no data, so they need no key."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _MEDIA_TYPES}
# The library that lays out the graph.
_FILES["dagre.js"] = Path(str(files("xstatic.pkg.dagre") / "data" / "dagre.min.js"))
_HEADERS = {
    # With Trusted Types and no policy, the browser itself refuses to turn a string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}

router = APIRouter(include_in_schema=False)


@router.get("/")
async def page() -> FileResponse:
    return await asset("index.html")


@router.get("/static/{name}")
async def asset(name: str) -> FileResponse:
    if name not in _FILES:
        raise HTTPException(404, "The console has no such file.")
    return FileResponse(_FILES[name], media_type=_MEDIA_TYPES[_FILES[name].suffix], headers=_HEADERS)
