"""Shortens one text to a size, and says so."""

from turnbudget.harness.messages import Part
from turnbudget.harness.view import View


def cut_marker(part: Part) -> str:
    media = ", media included" if part.media else ""
    return f"[cut to fit: {part.source} held {part.tokens:,} tokens{media}]"


def shrunk(part: Part, tokens: int, view: View) -> str:
    """Both ends of the text around the marker, which is all that is left when `tokens` is small."""
    marker = cut_marker(part)
    room = tokens - view.count(f"\n{marker}\n")
    while room > 0:
        start = view.prefix(part.text, room * 2 // 3)
        end = _suffix(part.text[len(start) :], room // 3, view)
        text = "\n".join(filter(None, (start, marker, end)))
        if (excess := view.count(text) - tokens) <= 0:
            return text
        room -= excess
    return marker


def _suffix(text: str, tokens: int, view: View) -> str:
    end = text[max(0, len(text) - tokens * 6) :]
    while (size := view.count(end)) > tokens:
        end = end[len(end) - len(end) * tokens // size :]
    return end
