"""A model's Markdown as a tree of data, from which the console builds elements. No HTML is made or passed on."""

from dataclasses import dataclass, field

from markdown_it import MarkdownIt
from markdown_it.token import Token

MAX_LENGTH = 50_000
MAX_DEPTH = 20
_SCHEMES = ("http://", "https://", "mailto:")
_PARSER = MarkdownIt("js-default")


@dataclass
class Element:
    """Only a link has an `href`, a numbered list a `start`, and a table's cell an `align`."""

    tag: str
    children: list["Element | str"] = field(default_factory=list)
    href: str | None = None
    start: int | None = None
    align: str | None = None


def markdown_tree(text: str) -> list[Element | str] | None:
    """None for text that is too long or too deeply nested, and so is better shown as it is."""
    if len(text) > MAX_LENGTH:
        return None
    path = [Element("")]
    for block in _PARSER.parse(text):
        for token in (block.children or ()) if block.type == "inline" else [block]:
            if token.hidden:
                continue
            if token.nesting < 0:
                path.pop()
                continue
            path[-1].children.append(node := _node(token))
            if token.nesting > 0 and isinstance(node, Element):
                path.append(node)
            if len(path) > MAX_DEPTH:
                return None
    return path[0].children


def _node(token: Token) -> Element | str:
    match token.type:
        case "link_open":
            return _link(str(token.attrs["href"]), [])
        case "image":
            # To load it would send its address, and whatever the model put in that, to a stranger.
            return _link(str(token.attrs["src"]), [f"[Image: {token.content or token.attrs['src']}]"])
        case "fence" | "code_block":
            return Element("pre", [token.content.removesuffix("\n")])
        case "code_inline":
            return Element("code", [token.content])
        case "ordered_list_open":
            return Element("ol", start=int(token.attrs.get("start", 1)))
        case "th_open" | "td_open":
            return Element(token.tag, align=str(token.attrs.get("style", "")).partition(":")[2] or None)
    return Element(token.tag) if token.tag else token.content


def _link(address: str, children: list[Element | str]) -> Element:
    return Element("a", children, address) if address.lower().startswith(_SCHEMES) else Element("span", children)
