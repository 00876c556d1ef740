"""Tells, from their wording, which of a user's sentences bind the agent. The cues are English."""

import re

from turnbudget.policies.text import any_of, sentences

TERSE = 200  # characters
_ORDER = any_of(r"""
    (?:^|(?<=[:;,-]\s)|(?:please|but|and|you|we)_)(?:never|always|don['’]?t|do_not|only|avoid|make_sure)
    must mustn['’]t under_no_circumstances forbidden not_allowed off.limits prohibited remember_(?:that|to)
    ^(?:actually|correction|important|wait|no(?=[,.!])|stop) instead from_now_on no_longer changed_my_mind
    i_meant
""")
_WISH = any_of(r"""
    ^(?:yes|ok|okay|use|keep) approved? go_ahead confirm(?:ed)? authori[sz]ed? you_(?:may|can) prefer\w*
    rather i(?:['’]d|_would)_like i_(?:want|need) should(?:n['’]t)? can(?:not|['’]t) at_(?:most|least)
    no_more_than unless without never only
""")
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
        (sentence, 2 if _ORDER.search(sentence.lstrip("-*• ")) else 1 if _WISH.search(sentence) else least)
        for line in text.splitlines()
        for sentence in sentences(line)
    ]


def asks(text: str) -> bool:
    return bool(_QUESTION.search(text))


def forbids(text: str) -> bool:
    return any(force == 2 for _, force in forceful(text))
