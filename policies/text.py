"""Text tools that policies share."""

import json
import re

from turnbudget.harness.messages import Call
from turnbudget.harness.view import View

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")
_PLAIN_WORD = re.compile(r"[a-z0-9]+")
SHORT_ARGUMENT = 120


def sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


def plain_words(text: str) -> set[str]:
    return set(_PLAIN_WORD.findall(text.lower()))


def question_text(view: View) -> str:
    return view.question.text if view.question else ""


def quoted(text: str) -> str:
    """One line in quotes that can close neither its quotation nor a tag around it."""
    line = json.dumps(text, ensure_ascii=False).replace("</", "<\\/")
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line)


def clipped(text: str, characters: int) -> str:
    line = " ".join(text[: characters * 4].split())
    return line if len(line) <= characters and len(text) <= characters * 4 else line[:characters] + "…"


def described(call: Call) -> str:
    """A call in words. A long argument is only measured, so that no model imitates a cut-off body."""
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = call.arguments
    listed = []
    for name, value in (arguments if isinstance(arguments, dict) else {"input": arguments}).items():
        shown = json.dumps(value, ensure_ascii=False).replace("</", "<\\/")
        fits = len(shown) <= SHORT_ARGUMENT
        listed.append(f"{bare(name)}={shown}" if fits else f"{bare(name)} of {len(shown):,} characters")
    return f"{bare(call.name)}({', '.join(listed)})"


def bare(name: str) -> str:
    """A tool's or an argument's name, in quotes unless it is harmless."""
    return name if re.fullmatch(r"[\w.:-]{1,80}", name) else quoted(clipped(name, 80))
