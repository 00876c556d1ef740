"""Keeps the model's own notes in front of it, without touching the prefix when it writes one."""

import json
from collections.abc import Mapping, Sequence

from turnbudget.harness.items import Item

HEADING = "Notes that you saved earlier with the notes tool:"


def written_notes(notes: Mapping[str, str]) -> str:
    return "\n".join(json.dumps({title: text}, ensure_ascii=False)[1:-1] for title, text in notes.items())


def locate(notes: Mapping[str, str], conversation: Sequence[Item]) -> tuple[list[Item], str]:
    """The steps whose calls already show a current note, and a text for the notes that none shows."""
    unseen, steps = dict(notes), []
    for step in reversed(conversation if notes else ()):
        # A step with other calls may be large, so it must stay free to go.
        if step.calls and all(call.name == "notes" for call in step.calls):
            written = [_arguments(call.arguments) for call in step.calls]
            titles = {t for t, text in unseen.items() if {"title": t, "text": text} in written}
            if titles:
                steps.append(step)
                unseen = {title: text for title, text in unseen.items() if title not in titles}
    return steps, f"{HEADING}\n{written_notes(unseen)}" if unseen else ""


def _arguments(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None
