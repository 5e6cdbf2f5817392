"""Files that a model looks at, rather than reads as text."""

import re

from greenroom.schema.errors import FileError
from greenroom.schema.messages import File, Image

# As base64 this is 5 MB, the least that a provider allows.
MAX_IMAGE_BYTES = 3_750_000
# By content, since a provider refuses a file that is not what its type says.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-\d",
}


def media_of(name: str, data: bytes) -> Image | File | None:
    """None unless it is an image or a PDF."""
    kind = next((kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)
    if kind == "application/pdf":
        return File(data=data, media_type=kind, name=name)
    if kind and len(data) > MAX_IMAGE_BYTES:
        raise FileError(f"The image is over {MAX_IMAGE_BYTES:,} bytes, too large for a model. Scale it down.")
    return Image(data=data, media_type=kind) if kind else None
