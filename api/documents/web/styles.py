"""The few properties of CSS that change what a page says."""

import re
from collections.abc import Iterator
from contextlib import suppress

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

# What a browser does of itself.
_DEFAULTS = {
    "sup": "vertical-align: super",
    "sub": "vertical-align: sub",
    "s, strike, del": "text-decoration: line-through",
    "[hidden], dialog:not([open])": "display: none",
}
_PROPERTY = re.compile(
    r"(?<![\w-])(display|visibility|vertical-align|text-decoration|font-family|list-style|font-size|opacity"
    r"|position|top|bottom|left|max-height|overflow|color|background|float|content|width|height|border"
    r"|(?:margin|padding)(?:-left|-right)?)(?:-line|-type|-color|-image)?\s*:([^;]*)",
    re.IGNORECASE,
)

_ANY_SCREEN = re.compile(r"@media\s+(only\s+)?(screen|all)(\s*,\s*\w+)*", re.IGNORECASE)
_ZERO = re.compile(r"0*\.?0+[a-z%]*(\s*!.*)?")
_FAR_OFF = re.compile(r"-\d{3,}")
_WIDE = re.compile(r"(?<![\d.-])(([3-9]|[1-9]\d+)(\.\d+)?p[xt]|([1-9][\d.]*|0?\.[2-9]\d*)r?em)")
_BOX_SIZE = re.compile(r"([6-9]|[1-3]\d)(\.\d+)?p[xt]|(0?\.[4-9]\d*|[12](\.\d+)?)r?em|[2-9](\.\d+)?mm")
_NO_PAINT = re.compile(r"$|none|0|transparent|inherit|initial|unset|white\b|#fff(fff)?\b|rgb\((255\W+){3}")
_PSEUDO = re.compile(r"::?(?=(?:before|after)$)")
_STRING = re.compile(r"""(?<!\()(["'])(.*?)\1""")
_ESCAPE = re.compile(r"\\([0-9a-fA-F]{1,6}) ?")

Style = dict[str, str]  # a property of `::before` is named as in `before content`


def styles_of(page: LexborHTMLParser, linked: str) -> dict[int, Style]:
    """By element. It is the cascade in short: importance, then specificity, then order."""
    stylesheet = "\n".join([linked, *(node.text() for node in page.css("style"))])
    found: list[tuple[tuple[int, ...], list[LexborNode], str, str]] = [
        ((), page.css(selector), "", text) for selector, text in _DEFAULTS.items()
    ]
    for selectors, declarations in _rules(stylesheet):
        for selector in selectors.split(",") if _PROPERTY.search(declarations) else ():
            with suppress(SelectolaxError):
                weight = (0, selector.count("#"), sum(map(selector.count, ".:[")))
                owner, *pseudo = _PSEUDO.split(selector.strip())
                found.append((weight, page.css(owner), "".join(pseudo), declarations))
    found += [((0,), [node], "", f"font-family: {node.attrs['face']}") for node in page.css("font[face]")]
    found += [((1,), [node], "", node.attrs.get("style") or "") for node in page.css("[style]")]
    styles: dict[int, Style] = {}
    for _, nodes, side, declarations in sorted(found, key=lambda rule: rule[0]):
        for written, text in _PROPERTY.findall(declarations):
            name, value = f"{side} {written.lower()}".strip(), text if written == "content" else text.lower()
            for style in (styles.setdefault(node.mem_id, {}) for node in nodes):
                if "!" in value or "!" not in style.get(name, ""):
                    style[name] = value.strip()
    return styles


def hides(style: Style, node: LexborNode) -> bool:
    """Mails hide their preview, and pages what is only for a screen reader, in many ways."""
    if style.get("display", "").startswith("none") or style.get("visibility", "").startswith("hidden"):
        return True
    if _ZERO.fullmatch(style.get("max-height", "")) and style.get("overflow", "").startswith("hidden"):
        return True
    if style.get("position", "").startswith("absolute") and _FAR_OFF.match(style.get("left", "")):
        return True
    # Layouts give these to a frame, whose children have sizes of their own or are faded in.
    is_nil = any(_ZERO.fullmatch(style.get(name, "")) for name in ("font-size", "opacity"))
    return is_nil and node.tag in ("span", "font", "div", "p") and next(node.iter(), None) is None


def stands_apart(style: Style, parent: Style) -> bool:
    """Whether an element is a box of its own in its line, or keeps a distance from its neighbours."""
    return (
        style.get("display", "").startswith(("inline-", "table-cell"))
        or style.get("float", "").startswith(("left", "right"))
        or style.get("position", "").startswith("absolute")
        or parent.get("display", "").removeprefix("inline-").startswith(("flex", "grid"))
        or any(name.startswith(("margin", "padding")) and _WIDE.search(style[name]) for name in style)
    )


def fills_a_box(style: Style, node: LexborNode) -> bool:
    """Whether an element, or what stands before or after it, is a small empty box with a background."""
    for side in ("", "before ", "after "):
        ground = style.get(f"{side}background", "")
        if _NO_PAINT.match(ground) and "url(" not in ground:
            continue
        is_small = all(_BOX_SIZE.match(style.get(side + name, "")) for name in ("width", "height"))
        is_framed = node.tag in ("span", "i", "b") and not _NO_PAINT.match(style.get(f"{side}border", ""))
        if (is_small or is_framed) and (side or not node.text().strip()):
            return True
    return False


def added_text(style: Style, side: str) -> str:
    """What the stylesheet writes `before` or `after` an element, such as a minus sign or a tick."""
    if "none" in style.get(f"{side} display", "") or "hidden" in style.get(f"{side} visibility", ""):
        return ""
    content = style.get(f"{side} content", "")
    strings = "" if "counter" in content else "".join(text for _, text in _STRING.findall(content))
    return _ESCAPE.sub(_unescaped, strings)


def _unescaped(escape: re.Match[str]) -> str:
    return int(escape[1], 16).to_bytes(4, "big").decode("utf-32-be", "replace")


def _rules(stylesheet: str) -> Iterator[tuple[str, str]]:
    """Without those under a condition, such as a narrow screen."""
    depth, screens, selectors = 0, 0, ""
    pieces = re.split("([{}])", re.sub(r"(?s)/\*.*?(?:\*/|$)|<!--|-->", "", stylesheet))
    for text, brace in zip(pieces[::2], pieces[1::2], strict=False):
        if depth == screens:
            selectors = text.rpartition(";")[2].strip()
            screens += bool(brace == "{" and _ANY_SCREEN.fullmatch(selectors))
        elif depth == screens + 1 and brace == "}" and not selectors.startswith("@"):
            yield selectors, text
        depth = max(0, depth + (1 if brace == "{" else -1))
        screens = min(screens, depth)
