"""Tells, from their wording, which of a user's sentences bind the agent. The cues are English."""

import re

from turnbudget.policies.text import sentences

TERSE = 200  # characters
_ORDER = re.compile(
    r"(?:^|[:;,-]\s+|\b(?:please|but|and|you|we)\s+)(?:never|always|don['’]?t|do not|must|only|avoid|make sure)\b"
    r"|\b(?:must|mustn['’]t|under no circumstances|forbidden|not allowed|off[- ]limits|prohibited|remember (?:that|to))\b"
    r"|^\W*(?:actually|correction|important|wait|no[,.!]|stop\b)|\b(?:instead|from now on|no longer|changed my mind|i meant)\b",
    re.IGNORECASE,
)
_WISH = re.compile(
    r"^\W*(?:yes|ok(?:ay)?|use|keep)\b|\b(?:approved?|go ahead|confirm(?:ed)?|authori[sz]ed?|you (?:may|can)|prefer\w*|rather"
    r"|i(?:['’]d| would) like|i (?:want|need)|should(?:n['’]t)?|can(?:not|['’]t)|at (?:most|least)|no more than|unless"
    r"|without|never|only|allergic|deadline)\b",
    re.IGNORECASE,
)
_QUESTION = re.compile(
    r"[?？؟]|^\W*(?:what|which|who|when|where|why|how|remind|recall|repeat|tell me)\b", re.IGNORECASE
)


def forceful(text: str) -> list[tuple[str, int]]:
    """Each sentence with its force.

    That is 2 for a prohibition, rule or correction, 1 for an approval, limit or preference, and else 0.
    A terse statement counts as 1 whatever its words: in any language, it is rarely small talk.
    """
    least = int(len(text) <= TERSE and not asks(text))
    return [
        (sentence, 2 if _ORDER.search(sentence) else 1 if _WISH.search(sentence) else least)
        for line in text.splitlines()
        for sentence in sentences(line)
    ]


def asks(text: str) -> bool:
    return bool(_QUESTION.search(text))


def forbids(text: str) -> bool:
    return any(force == 2 for _, force in forceful(text))
