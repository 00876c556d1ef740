"""Whether rules say the same thing, or opposite things.

Overlap cannot tell: long rules that differ only in `most` and `least` overlap almost wholly. So two
rules are duplicates only if the same words are left, in the same order, once those that carry nothing
are gone. Every comparison is by key, which keeps it linear. The word lists are English; in another
language, duplicates may differ only in case, spacing and punctuation.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from turnbudget.harness.search import terms

Words = tuple[str, ...]


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_FILLERS = _word_set("a an the please do does must you")
_UNIVERSALS = _word_set("always all every")
_SYNONYMS = {"never": "not", "inside": "in", "whenever": "when", "each": "every"}
_NEGATIONS = _word_set("not no avoid without")
_STRESSED = _FILLERS | _UNIVERSALS | _NEGATIONS  # in capitals for emphasis
_OPPOSITES = {
    **{"after": "before", "disable": "enable", "disabled": "enabled", "exclude": "include", "off": "on"},
    **{"false": "true", "outside": "in", "deny": "allow", "forbid": "allow", "forbidden": "allowed"},
    **{"optional": "required", "without": "with"},
}
_NUMBERS = _word_set("zero one two three four five six seven eight nine ten twelve twenty hundred once twice")
_NO_SUBJECT = _NEGATIONS | _NUMBERS | _UNIVERSALS
_SECONDS = {  # in each unit of time
    name: seconds
    for seconds, names in {
        "0.001": "ms millisecond milliseconds",
        "1": "s sec secs second seconds",
        "60": "m min mins minute minutes",
        "3600": "h hr hrs hour hours",
        "86400": "d day days",
        "604800": "week weeks",
    }.items()
    for name in names.split()
}

_QUOTED = re.compile(r"""(`[^`]*`|"[^"]*"|(?<!\w)'[^'\n]*'(?!\w))""")
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_OPENING = re.compile(r"^(?:(?:always|please) )?(?:make sure|be sure|remember|ensure) (?:to|that|you) ", re.I)
_CONDITION_FIRST = re.compile(r"^((?:before|after|when|whenever|if|unless) [^,.:;]+), ([^,.:;]+)\.?$", re.I)
_CONTRACTION = re.compile(r"\b(?:(ca)n(?:'t|not)|(do|does|must|should|is|are)n'?t)\b", re.I)
_WITHIN_A_PLACE = re.compile(
    r"(?i)\bwithin\b(?! \W?\d| (?:\S+ ){0,2}(?:second|minute|hour|day|week|month|year))"
)
_EMPHASIS = re.compile(r"^\*\*(?=\w)|(?<=\w)\*\*(?=\W*$)")
_WITH_UNIT = re.compile(r"(\d[\d.,]*)-?([a-z]+)")
_DIGITS = re.compile(r"[\d.,]*\d")
_FLAG = re.compile(r"--?[^\W\d].*")


class Particulars(NamedTuple):
    """What two rules on one subject must share, or else they pull apart."""

    numbers: Words
    flags: Words
    negations: int


def meaning(rule: str) -> Words:
    """The same for two rules only if either can stand for the other."""
    text = " ".join(unicodedata.normalize("NFC", rule).translate(_STRAIGHT_QUOTES).split())
    text = _CONDITION_FIRST.sub(r"\2 \1", _OPENING.sub("", text))
    words: list[str] = []
    for index, piece in enumerate(_QUOTED.split(text)):
        if index % 2:  # quoted words are names or code
            words += [word.removesuffix("()") for word in piece[1:-1].split()]
            continue
        prose = _CONTRACTION.sub(lambda found: f"{found[2] or 'can'} not", _WITHIN_A_PLACE.sub("in", piece))
        for written in (prose.lstrip(".,;:!)") if index else prose).split():
            _extend(words, _plain(written, keep_capitals=bool(words) and not text.isupper()))
    return tuple(words) or (rule,)


def _plain(written: str, keep_capitals: bool) -> str:
    """Case stays where it may be a name's: in `plan A`, `MB` or `-R`."""
    word = _EMPHASIS.sub("", written).rstrip(".,;:!。)").strip("(") or written
    folded = _SYNONYMS.get(word.casefold(), word.casefold())
    is_name = keep_capitals and (word == "A" or (word[1:] != word[1:].lower() and folded not in _STRESSED))
    return folded if word.isalpha() and not is_name else word


def _extend(words: list[str], word: str) -> None:
    if word in _FILLERS:
        return
    # These three add nothing to an instruction, though they do to a negation: "not always".
    if words and _NEGATIONS.isdisjoint(words[-5:-1]):
        if words[-1] == "always" or (words[-1] == "all" and word.endswith("s")):
            words.pop()
        elif words[-1] == "every" and word.isalpha():
            words.pop()
            word += "s"
    words.append(word)


def particulars(words: Words) -> Particulars:
    return Particulars(
        tuple(filter(_is_number, _units_as_numbers(words))),
        tuple(sorted(filter(_FLAG.fullmatch, words))),
        sum(word in _NEGATIONS or word in _OPPOSITES for word in words),
    )


def _is_number(word: str) -> bool:
    return word in _NUMBERS or any(map(str.isdigit, word))


def _units_as_numbers(words: Words) -> list[str]:
    """A unit of time belongs to its number, however it is spelt: `2m` and `2 minutes` are both 2, 60."""
    found: list[str] = []
    for before, word in itertools.pairwise(("", *words)):
        if (joined := _WITH_UNIT.fullmatch(word)) and joined[2] in _SECONDS:
            found += [joined[1], _SECONDS[joined[2]]]
        else:
            found.append(_SECONDS[word] if word in _SECONDS and _is_number(before) else word)
    return found


def subject(words: Words) -> Words:
    """What a rule is about, without its particulars."""
    rest = " ".join(
        _OPPOSITES.get(word, word)
        for word in _units_as_numbers(words)
        if word in _OPPOSITES or not (word in _NO_SUBJECT or _FLAG.fullmatch(word))
    )
    return tuple(terms(" ".join(word for word in _DIGITS.sub("", rest).split() if word != "should")))


def neighbours(words: Words) -> Iterator[int]:
    """Keys that two rules share if one word was changed, added or dropped."""
    base, modulus = 1_000_003, 2**61 - 1

    def extend(total: int, word: str) -> int:
        return (total * base + hash(word)) % modulus

    prefixes = list(itertools.accumulate(words, extend, initial=0))
    yield prefixes[-1]
    suffix, scale = 0, 1
    for index in reversed(range(len(words))):
        yield (prefixes[index] * scale + suffix) % modulus
        suffix, scale = (suffix + hash(words[index]) * scale) % modulus, scale * base % modulus
