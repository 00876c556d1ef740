"""What wording alone shows of rules: that they repeat, oppose or reword each other, or guard against harm.

Overlap cannot tell: long rules that differ only in `most` and `least` overlap almost wholly. So two
rules are duplicates only if the same words are left, in the same order, once the fillers are gone. Every
comparison is by key, which keeps it linear. The word lists are English; in another language, duplicates may
differ only in case, spacing and punctuation.
"""

import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from turnbudget.harness.runtime import MEGABYTE, cached_by_text
from turnbudget.harness.text import CACHED_BYTES, TERM_BYTES, function_words, keywords, single_spaced, terms
from turnbudget.playbook.document import key_name
from turnbudget.playbook.entry import Entry, Switch, grouped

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
STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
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
_FORBIDDING_START = re.compile(r"\W*(?:\w+ ){0,2}(?:never|not|no|avoid|\w+n['’]t)\b", re.IGNORECASE)
_FORBIDDING_HEADING = re.compile(
    r"\W*(?:(?:you|things|what|to|must|should) )*(?:never|(?:do )?not|don['’]?t|(?P<avoid>avoid))s?"
    r"(?: to)?(?: do)?(?: this| these)?\W*",
    re.IGNORECASE,
)


class Particulars(NamedTuple):
    """Two rules on one subject contradict each other if they differ in these."""

    numbers: Words
    flags: Words
    negations: int


def as_meant(entry: Entry) -> str:
    """The rule as it reads without its section: "Push to main" under "Never" is "Never push to main"."""
    heading = _FORBIDDING_HEADING.fullmatch(entry.section.rpartition(" > ")[2])
    if not heading or _FORBIDDING_START.match(entry.rule):
        return entry.rule
    rule = re.sub(r"^[A-Z](?=[a-z]*\s)", lambda initial: initial[0].lower(), entry.rule)
    return f"{'Avoid' if heading['avoid'] else 'Never'} {rule}"


def meaning_of(entry: Entry) -> Words:
    """Of its rule as it is meant under its heading."""
    return meaning(as_meant(entry))


def _size_of(words: Words) -> int:
    return TERM_BYTES * len(words)


@cached_by_text(CACHED_BYTES, _size_of)
def meaning(rule: str) -> Words:
    """A rule's words in a standard form. Two rules have the same ones only if they say the same."""
    text = " ".join(unicodedata.normalize("NFC", rule).translate(STRAIGHT_QUOTES).split())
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
    # "Always", "all" and "every" add nothing to an instruction, except after a negation: "not always".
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


def sharing_a_key(
    entries: Iterable[Entry], keys: Callable[[Entry], Iterable[Hashable]]
) -> Iterator[list[Entry]]:
    """For each key that several entries of one reach have, those entries in their order."""
    for of_a_reach in grouped(entries, lambda entry: entry.reach).values():
        first: dict[Hashable, Entry] = {}  # nearly every key has one holder, and needs no list
        shared: dict[Hashable, list[Entry]] = {}
        for entry in of_a_reach:
            for key in dict.fromkeys(keys(entry)):
                if first.setdefault(key, entry) is not entry:
                    shared.setdefault(key, [first[key]]).append(entry)
        yield from (shared[key] for key in first if key in shared)


def neighbours(words: Words) -> Iterator[int]:
    """A hash of the words, then of the words with each one left out in turn.

    Two rules share one of these if one word was changed, added or dropped.
    """
    base, modulus = 1_000_003, 2**61 - 1

    def extend(total: int, word: str) -> int:
        return (total * base + hash(word)) % modulus

    prefixes = list(itertools.accumulate(words, extend, initial=0))
    yield prefixes[-1]
    suffix, scale = 0, 1
    for index in reversed(range(len(words))):
        yield (prefixes[index] * scale + suffix) % modulus
        suffix, scale = (suffix + hash(words[index]) * scale) % modulus, scale * base % modulus


BEARING_KEYWORDS = 0.2  # low, because to miss that a rule mattered is the worse error
# Any instruction may hold these, whatever it is about.
_INSTRUCTION_WORDS = (
    "always never not no don must may only all every before after until while during use make"
)


def bearing_on(task: str, entries: Iterable[Entry]) -> Iterator[Entry]:
    """The entries that share enough keywords with the task. A text without keywords matches any other."""
    asked = set(_topic(task))
    for entry in entries:
        own = _topic(f"{entry.section} {entry.rule}")
        if len(asked.intersection(own)) >= BEARING_KEYWORDS * min(len(own), len(asked)):
            yield entry


@cached_by_text(10 * MEGABYTE, _size_of)
def _topic(text: str) -> Words:
    return tuple(keywords(text) - keywords(_INSTRUCTION_WORDS))


SHARED_KEYWORDS = 0.5  # two versions of one rule share this much of the shorter one's keywords
COMMON_KEYWORD = 50  # a word that more new rules have is ignored, or pairing would be quadratic
_EMPHATIC_WORDS = "always all every please must make sure"
# One of these, added or dropped, can turn a rule round while all its other words stay.
_TURNS = "instead rather stop longer except unless but skip over only deprecated obsolete replace drop remove"


def successors(old: Sequence[Entry], new: Sequence[Entry]) -> dict[int, int]:
    """For the index of each old rule that has one, the index of its new version. The closest pair first."""
    old_words, new_words = ([keywords(entry.rule) for entry in entries] for entries in (old, new))
    holders, same_text = collections.defaultdict(list), collections.defaultdict(list)
    for index, words in enumerate(new_words):
        same_text[new[index].rule].append(index)
        for word in words:
            holders[word].append(index)
    pairs = []
    for before, words in enumerate(old_words):
        near = {index for word in words if len(holders[word]) <= COMMON_KEYWORD for index in holders[word]}
        for after in near.union(same_text[old[before].rule][:COMMON_KEYWORD]):
            shared, sizes = len(words & new_words[after]), (len(words), len(new_words[after]))
            if shared >= SHARED_KEYWORDS * min(sizes):
                moved = old[before].section != new[after].section
                pairs.append((-shared / max(1, *sizes), moved, before, after))
    found: dict[int, int] = {}
    taken = set()
    for _, _, before, after in sorted(pairs):
        if before not in found and after not in taken:
            found[before] = after
            taken.add(after)
    return found


def is_rewording(old: Entry, new: Entry) -> bool:
    """Whether the new rule may keep the old one's counts.

    Words may come or go, but none may take another's place: nothing in the spelling tells a synonym from a
    new value, such as pnpm for npm.
    """
    if particulars(meaning(old.section)).negations != particulars(meaning(new.section)).negations:
        return False
    before, after = meaning(old.rule), meaning(new.rule)
    if before == after:
        return True
    shorter, longer = sorted((_content(before), _content(after)), key=len)
    remaining = iter(longer)
    return (
        particulars(before) == particulars(after)
        and 2 * len(shorter) >= len(longer)
        and all(word in remaining for word in shorter)  # in the same order
        and set(terms(_TURNS)).isdisjoint(set(longer) - set(shorter))
    )


def _content(words: Sequence[str]) -> list[str]:
    empty = (function_words() | keywords(_EMPHATIC_WORDS)) - set(terms(_TURNS))
    return [term for term in terms(" ".join(words)) if term not in empty]


# A wide net, in English: a rule that is caught by mistake only waits for a person.
_PROHIBITION = (
    r"never|(?:do|must|may|shall|should) not|(?:do|must|should)n['’]?t|under no|forbid\w*|prohibit\w*"
    r"|not (?:allowed|permitted)|refuse"
)
_PRECAUTION = r"(?:ask|check|confirm|verify|approval|permission|consent|back ?up)\b.{0,80}\b(?:before|first)"
_STAKES = (
    r"safety|security|privacy|confidential|sensitive|secrets?|passwords?|credentials?|api keys?|pii"
    r"|personal data|encrypt\w*|redact\w*|emergenc\w+|irreversible|destructive"
    r"|danger\w*|hazard\w*|fire|injur\w+|allerg\w+|fraud\w*|illegal\w*"
)
_SAFETY = re.compile(rf"\b(?:{_PROHIBITION}|{_PRECAUTION}|{_STAKES})\b|^no\b", re.IGNORECASE)
_SWITCH: TypeAdapter[bool] = TypeAdapter(Switch)


def is_safety_rule(entry: Entry) -> bool:
    """The entry's `safety` key decides, and without one its wording and its section do."""
    if (marked := safety_mark(entry)) is not None:
        return marked
    return any(_SAFETY.search(single_spaced(text)) for text in (entry.rule, entry.section))


def safety_mark(entry: Entry) -> bool | None:
    """What its `safety` key says, or None if it has none."""
    for key, value in entry.other.items():
        if key_name(key) == "safety" and value is not None:
            try:
                return _SWITCH.validate_python(value)
            except ValidationError:  # such as `safety: high`
                return True
    return None
