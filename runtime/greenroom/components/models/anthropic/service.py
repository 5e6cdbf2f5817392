"""Where Anthropic's API is, and its quirks."""

import os

from greenroom.components.models.anthropic.stream import ANTHROPIC
from greenroom.components.models.quirks import IMAGES_AND_PDF, Quirks
from greenroom.components.models.transport.endpoint import Service


def environment_headers() -> dict[str, str]:
    lines = (line.partition(":") for line in os.environ.get("ANTHROPIC_CUSTOM_HEADERS", "").split("\n"))
    token = os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()
    custom = {name.strip().lower(): value.strip() for name, colon, value in lines if colon}
    return ({"authorization": f"Bearer {token}"} if token else {}) | custom


SERVICE = Service("https://api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", environment_headers)

QUIRKS = Quirks(
    name=ANTHROPIC,
    call_ids=r"[A-Za-z0-9_-]+",
    media=IMAGES_AND_PDF + r"|text/plain",
    tool_media=IMAGES_AND_PDF,
    media_by_url=IMAGES_AND_PDF,
    media_urls=r"https?://.*",
    max_image_bytes=(5 << 20) * 3 // 4,  # 5 MB in base64.
    media_in_results=True,
    user_after_tool=True,
    alternates=True,
    signs_history=True,
)
