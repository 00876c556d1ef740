"""Keeps users' text from acting on a terminal."""

import re

# Control characters other than tab and newline, lone surrogates, and direction overrides.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)
