"""What a provider accepts, as data."""

from dataclasses import dataclass

IMAGES = r"image/(png|jpeg|gif|webp)"
IMAGES_AND_PDF = IMAGES + r"|application/pdf"


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """One provider's rules for a request. The defaults suit most servers. Patterns must match in full."""

    # A reply's private fields go back only under the same name, and to the same host.
    name: str = "custom"
    # And only to the same model, for a host that serves several makers' models.
    private_to_model: bool = False
    # An id that does not match is replaced by nine letters and digits.
    call_ids: str = r".{1,40}"
    names_start_with_letter: bool = False
    max_tools: int | None = None

    # The media types that a user may send, those that a tool may, and those that may be given by URL.
    media: str = IMAGES_AND_PDF + r"|audio/(wav|x-wav|mpeg|mp3)"
    tool_media: str = IMAGES_AND_PDF
    media_by_url: str = IMAGES
    media_urls: str = r".*"
    max_image_bytes: int = 20 << 20
    # If not, a tool's media follows in a user message.
    media_in_results: bool = False

    # System messages are joined into one, placed first.
    one_system: bool = True
    # If not, a short assistant message goes between them.
    user_after_tool: bool = False
    # A user speaks first and last, and neighbouring turns of one role are joined.
    alternates: bool = False
    # A signature covers the tools and every earlier message, so reasoning is left out once those have changed.
    signs_history: bool = False
