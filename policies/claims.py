"""Reads a plain English sentence as "this subject has this value", to tell when a later one replaces it.

It is wary on purpose: a sentence that it cannot read, or that hedges, replaces nothing.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from turnbudget.harness.ranking import keywords, terms


def _any_of(words: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{'|'.join(word.replace('_', ' ') for word in words.split())})\b", re.IGNORECASE)


UNSETTLED = _any_of(
    r"propos\w* suggest\w* request\w* recommend\w* consider\w* plan(?:s|ned|ning)_to draft\w* tentative\w* pending"
    r" unconfirmed unverified rumou?r\w* alleged\w* claim(?:s|ed) say(?:s)? said think\w* believ\w* maybe perhaps"
    r" possibly might could would should will may_be if unless until temporar\w* example hypothetic\w* idea option"
    r" want\w* hope\w* not never no_longer \w+n['’]t formerly previously used_to once also too another additional"
)
UNDONE = _any_of(
    r"reject\w* declin\w* withdr\w* revert\w* roll\w*_back undo\w* undid cancel\w* abandon\w* veto\w* den(?:y|ied)"
    r" disregard ignore mistake\w* typo wrong incorrect not_(?:adopted|approved|applied) never_(?:adopted|approved|applied)"
)
NOT_ONLY_THE_LATEST = _any_of(
    r"was were did had been before previous\w* prior earlier original\w* initial\w* former\w* first old used_to ever"
    r" ago history past chang\w* since during when why all every each list compare differen\w* many yesterday"
    r" last_(?:week|month|year|time) as_of (?:19|20)\d\d"
)
CHANGE = _any_of(r"now current\w* correction corrected updated? changed new actually instead")

_PREAMBLE = re.compile(r"^(?:correction|update|note|actually|fyi)\W+", re.IGNORECASE)
_FILLER = re.compile(r"\b(?:now|current|currently|new|latest|updated|instead|from now on)\b", re.IGNORECASE)
_SETTING = re.compile(
    r"(?P<subject>.+?)(?:\s+(?:(?:has |have )?(?:been |was |were |is |are )?(?:changed|updated|corrected|reset|set"
    r"|raised|lowered|increased|reduced|renamed|switched|rotated) to|is|are)\s+|\s*[:=]\s+|=)(?P<value>.+)",
    re.IGNORECASE,
)
_PLACING = re.compile(
    r"(?P<subject>.+?) (?:(?:has|have|was|were|has been) )?(?P<verb>\w+)(?: (?:back|over|up|down))?"
    r" (?:to|into|in|at) (?:the )?(?P<place>[\w -]+)",
    re.IGNORECASE,
)
_MOVING = frozenset(
    terms("go goes went gone move travel return arrive come came walk head relocate transfer")
)
_WHERE = re.compile(r"\W*where\b", re.IGNORECASE)


class Claim(NamedTuple):
    """A claim replaces an earlier one with the same `key`. A `vague` one must also say that it does."""

    key: tuple[object, ...]
    vague: bool


class Reader:
    def __init__(self, question: str, sentences: Iterable[str]) -> None:
        self._moving = set(_MOVING) if _WHERE.match(question) else set()
        if self._moving:
            # Any other verb counts as one of moving if these texts use it with their known places.
            placings = [found for s in sentences if (found := _PLACING.fullmatch(_core(s)))]
            places = {found["place"] for found in placings if terms(found["verb"])[0] in _MOVING}
            uses: dict[str, list[bool]] = {}
            for found in placings:
                uses.setdefault(terms(found["verb"])[0], []).append(found["place"] in places)
            self._moving |= {verb for verb, known in uses.items() if 2 * sum(known) >= len(known)}

    def claim(self, sentence: str) -> Claim | None:
        if sentence.endswith("?") or UNSETTLED.search(sentence):
            return None
        core = _core(sentence)
        placed = _PLACING.fullmatch(core) if self._moving else None
        if placed and len(placed["place"].split()) <= 3 and terms(placed["verb"])[0] in self._moving:
            return Claim((_subject(placed["subject"]), "place"), vague=False)
        if not (setting := _SETTING.fullmatch(core)):
            return None
        # The value may differ in one slot only. "5 for guests" does not replace "9 for staff".
        words = setting["value"].split()
        numbers = [word for word in words if re.search(r"\d", word)]
        if len(numbers) == 1:
            frame = tuple("#" if word in numbers else word.lower() for word in words)
        elif not numbers and len(words) <= 3 and all(word[0].isupper() for word in words):
            frame = ("Name",)
        elif len(words) == 1:
            frame = ("word",)
        else:
            return None
        subject = _subject(setting["subject"])
        # "Ada is 40" and "Ada is 170" may both hold. "Ada's age is 40" names what it sets.
        return Claim((subject, frame), vague=frame == ("word",) or len(keywords(" ".join(subject))) < 2)


def _core(sentence: str) -> str:
    return " ".join(_FILLER.sub("", _PREAMBLE.sub("", sentence)).split()).rstrip(".!")


def _subject(text: str) -> tuple[str, ...]:
    """Word for word, since "Plan A" and "Plan", or "his key" and "her key", are different things."""
    return tuple(word for word in text.casefold().replace("’", "'").split() if word != "the")
