"""Checks a model's reply: that it is a summary at all, and that what it states has a source."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from turnbudget.harness.conversation.edits import CheckedFact
from turnbudget.harness.formats.native import json_objects_in
from turnbudget.harness.formats.replies import Answer
from turnbudget.harness.text import UNSPACED, encodable, keywords, single_spaced, terms
from turnbudget.policies.shared.english import refuses
from turnbudget.policies.shared.quoting import parsed_json
from turnbudget.policies.summarize.model import Rejected
from turnbudget.policies.summarize.prompts import EARLIER, Passage

UNVERIFIED = "[unverified]"
LONG_ENOUGH = 40  # words; a shorter text is not judged by shares of its words
SHORTEST_QUOTATION = 8  # characters; anything shorter is found almost anywhere

# Words that are joined as in a path, an address or a name in code, and numbers with their separators.
_TOKEN = re.compile(r"[A-Za-z_\d]+(?:(?:[.@/-]+|(?<=\d)[,:](?=\d))[A-Za-z_\d]+)*")
_NAME = re.compile(r"[_@]|[a-z][A-Z]|[A-Za-z]{2}\.[A-Za-z]|[A-Za-z]\.[A-Za-z]{2}|/.*/")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_WITH_UNIT = re.compile(rf"({_NUMBER.pattern})(?:-?[A-Za-z]{{1,3}}|(?:[-/][A-Za-z]+)+)?")  # 5th, 10GB, 30-day
_MEMBER = re.compile(r"[A-Za-z_]\w{4,}|[A-Z][a-z]+")  # unlike a file's extension
_RANGE = re.compile(r"([1-9]\d*)-([1-9]\d*)")
_LIST_MARKER = re.compile(r"^[ \t#*]*(\d{1,2})[.)] |(?<!\w)\((\d)\)", re.MULTILINE)
_WORD = re.compile(rf"[{UNSPACED}]{{1,2}}|[^\s{UNSPACED}]+")  # two characters, in a script without spaces
_ITEM = re.compile(r"(?<![A-Za-z_\d.,/#=-])(\d{1,2})(?:[.)] |[\u3001\uff09\uff0e](?!\d))")
_TIME = re.compile(r"(?<![\d:])(\d\d?):(\d\d)(?::(\d\d))?(?!\d)")
_FRAME = re.compile(r"<handover>(.*)<\\?/handover>", re.DOTALL | re.IGNORECASE)
_HEADING = re.compile(r"[A-Za-z_]+")
_ESCAPE = re.compile(r"\\(?:u([\dA-Fa-f]{4})|([nrt/\\]))")


class Checked(NamedTuple):
    text: str
    withheld: int


class Sources:
    def __init__(self, texts: Iterable[str]) -> None:
        # A backslash may start an escape, as in JSON, or stand for itself, as in a Windows path.
        given = "\n".join(texts)
        self._text = "\n".join(dict.fromkeys([given, _ESCAPE.sub(_unescaped, given)])).lower()
        written = set(_NUMBER.findall(self._text))
        listed = {piece for number in written for piece in number.split(",")}  # as in a row of values
        self._numbers = {reading for number in written | listed for reading in _readings(number)}
        times = {(int(hour), minute, second) for hour, minute, second in _TIME.findall(self._text)}
        self._times = times | {
            (hour, minute, short) for hour, minute, second in times for short in ("", second or "00")
        }

    def checked(self, summary: str, strictly: bool = True) -> Checked:
        """Without the identifiers and numbers that no source has. If that is most, `strictly` rejects it."""
        headings = _json_headings(summary)
        # In JSON, the "n" of an escaped line break is no part of the next word.
        spaced = _ESCAPE.sub(_spaced, summary) if headings else summary
        markers = {found.start(found.lastindex or 0) for found in _LIST_MARKER.finditer(spaced)}
        markers.update(_enumeration(spaced))
        values = [found for found in _TOKEN.finditer(spaced) if found.start() not in markers]
        values = [found for found in values if _is_value(found[0]) and found[0] not in headings]
        distinct = {found[0] for found in values}
        invented = {value for value in distinct if not self._has(value)}
        if strictly and len(invented) > max(2, len(distinct) / 2):
            raise Rejected("invents values")
        for found in reversed(values):
            if found[0] in invented:
                summary = summary[: found.start()] + UNVERIFIED + summary[found.end() :]
        return Checked(summary, len(invented))

    def _has(self, value: str) -> bool:
        if value[0] == value[-1] == "_" and value.strip("_") and self._has(value.strip("_")):
            return True  # Markdown's emphasis
        *owners, member = value.split(".")
        if (
            owners
            and _MEMBER.fullmatch(member)
            and all(self._has_whole(p.lower()) for p in (*owners, member) if p)
        ):
            return True  # a method under its class's name
        value = value.lower()
        if _NUMBER.fullmatch(value):
            return self._has_number(value) or ("," in value and all(map(self._has_number, value.split(","))))
        if self._has_whole(value):
            return True
        if time := _TIME.fullmatch(value.removesuffix("z").removesuffix("utc")):
            return (int(time[1]), time[2], time[3] or "") in self._times
        if _TIME.search(value):  # a range of times, or a date with its time
            pieces = re.split(r"(?<=:\d\d)[-/]|(?<=-\d\d)t", value)
            return len(pieces) > 1 and all(map(self._has, pieces))
        if re.search(r"\ds$", value) and self._has_whole(value[:-1]):
            return True  # a plural, such as "502s"
        if amount := _WITH_UNIT.fullmatch(value):
            return self._has_number(amount[1])
        if (ends := _RANGE.fullmatch(value)) and float(ends[1]) < float(ends[2]):
            return self._has_number(ends[1]) and self._has_number(ends[2])
        # A writer may join a value to a word, or list two with a slash: "ORD-17-related", "a_b/c_d".
        head, _, tail = value.rpartition("-")
        if tail.isalpha() and len(tail) > 3 and _is_value(head):
            return self._has(head)
        pieces = value.split("/")
        is_list = (
            len(pieces) > 1 and len({re.sub(r"\d+", "0", re.sub("[a-z_]+", "a", p)) for p in pieces}) == 1
        )
        return is_list and not value.replace("/", "").isdigit() and all(map(self._has_whole, pieces))

    def _has_number(self, written: str) -> bool:
        return not self._numbers.isdisjoint(_readings(written))

    def _has_whole(self, value: str) -> bool:
        """ "ORD-12" is not in "ORD-123", but "2031-05-17" is in "2031-05-17T09:30"."""
        before, after = (r"\d" if edge.isdigit() else "[a-z_]" for edge in (value[0], value[-1]))
        return bool(re.search(rf"{re.escape(value)}(?<!{before}.{{{len(value)}}})(?!{after})", self._text))


def summary_from(answer: Answer, instructions: str, must_be_framed: bool) -> str:
    """Raises `Rejected` for a broken reply. A refusal, in whatever language, lacks the frame."""
    if answer.cut_off:
        raise Rejected("cut off")
    if answer.calls:
        raise Rejected("calls a tool")
    framed = _FRAME.search(answer.text)
    text = framed[1].strip() if framed else answer.text
    if not re.search(r"\w", text):
        raise Rejected("blank")
    if _echoes(answer.text, instructions):
        raise Rejected("echoes the instructions")
    if refuses(text) or (must_be_framed and not framed):
        raise Rejected("is no summary")
    return text


def _echoes(reply: str, instructions: str) -> bool:
    """Whether most of the reply is copied from the instructions. Runs of characters suit any script."""
    replied, instructed = (
        " ".join(re.findall(r"\w+", text.casefold())) for text in (_FRAME.sub(r"\1", reply), instructions)
    )
    runs = [replied[at : at + 12] for at in range(max(1, len(replied) - 11))]
    return sum(run in instructed for run in runs) >= 0.7 * len(runs)


def reject_if_useless(summary: str, earlier: str, conversation: Iterable[str]) -> None:
    """Catches what a weak model writes, in any language. It cannot tell a wrong claim."""
    words = _WORD.findall(summary)
    runs = list(zip(words, words[1:], words[2:], strict=False))
    if len(words) >= LONG_ENOUGH and len(set(runs)) < len(runs) / 3:
        raise Rejected("repeats itself")
    if len(terms(earlier)) >= LONG_ENOUGH and len(summary) < len(earlier) / 4:
        raise Rejected("forgets the earlier summary")
    said = keywords(summary)
    if all(said.isdisjoint(terms(text)) for text in (earlier, *conversation)):
        raise Rejected("says nothing of the conversation")


def _enumeration(summary: str) -> Iterator[int]:
    """Where the numbers of a list within a line start. They count up from 1, as in "1) copy 2) compare"."""
    lists: list[list[int]] = [[]]
    for item in _ITEM.finditer(summary):
        if int(item[1]) == 1:
            lists.append([])
        if int(item[1]) == len(lists[-1]) + 1:
            lists[-1].append(item.start())
    return (start for starts in lists if len(starts) > 1 for start in starts)


def _unescaped(escape: re.Match[str]) -> str:
    if escape[1]:
        return chr(int(escape[1], 16))
    return " " if escape[2].isalpha() else escape[2]


def _spaced(escape: re.Match[str]) -> str:
    """As long as the escape, so that every value keeps its place."""
    return " \n" if escape[2] == "n" else " " * len(escape[0])


def _json_headings(summary: str) -> set[str]:
    """A model that is told to reply in JSON makes up keys such as "next_steps". They state no value."""
    reply = parsed_json(summary.strip("`").removeprefix("json").strip())
    keys = reply if isinstance(reply, dict) else ()
    return {key for key in keys if _HEADING.fullmatch(key) and summary.count(key) == 1}


def _is_value(token: str) -> bool:
    return any(map(str.isdigit, token)) or bool(_NAME.search(token.strip("_")))


def _readings(written: str) -> Iterator[str]:
    """A number in one spelling, whichever of the point and the comma groups its thousands."""
    written = "".join(str(int(each)) if each.isdigit() else each for each in written)  # from any script
    yield written
    for group, point in (",.", ".,"):
        if re.fullmatch(rf"(?:\d+|\d{{1,3}}(?:[{group}]\d{{3}})+)(?:[{point}]\d+)?", written):
            whole, _, fraction = written.replace(group, "").partition(point)
            yield f"{whole.lstrip('0') or 0}.{fraction.rstrip('0')}"


def checked_facts(chunk: Sequence[Passage], answer: Answer) -> list[CheckedFact | None]:
    """For each fact that the reply claims, that fact, or None if its source lacks the quotation."""
    sources = [each._replace(text=single_spaced(each.text)) for each in chunk if each.source != EARLIER]
    return [_supported(claimed, sources) for claimed in json_objects_in(answer.text) if "fact" in claimed]


def _supported(claimed: dict[str, object], sources: Sequence[Passage]) -> CheckedFact | None:
    match claimed:
        case {"fact": str(claim), "source": str(source), "quote": str(quote)} if claim.strip():
            quote = single_spaced(quote)
            # "port 543" is no quotation of "port 5433".
            edge = r"(?!(?<=[A-Za-z0-9])[A-Za-z0-9])"
            pattern = re.compile(edge + re.escape(quote) + edge)
            for passage in sources:
                is_whole_message = bool(quote) and quote == passage.text
                telling = len(quote) >= SHORTEST_QUOTATION or is_whole_message
                if telling and source.split()[:1] == [passage.source] and pattern.search(passage.text):
                    return CheckedFact(encodable(claim.strip()), passage.source, passage.speaker, quote)
    return None
