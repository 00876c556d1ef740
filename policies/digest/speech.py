"""Reads what a user, a harness or the agent said into statements."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from turnbudget.harness.conversation.items import Item, Part, span_of
from turnbudget.policies.digest.lines import GAP, QUOTE, lines_in
from turnbudget.policies.digest.statements import DigestEntry, Kind, Statement, length_of, statements_of
from turnbudget.policies.shared.prose import LINE, PIECE, TYPED, Sentence, is_prose, read_prose, shape_of
from turnbudget.policies.shared.quoting import parsed_json
from turnbudget.policies.shared.speakers import attachments, voices
from turnbudget.policies.shrink.extracts import Extract
from turnbudget.policies.shrink.spans import GAP_LINE

ALIKE = 3  # lines that differ only in their numbers are a log, if there are so many

_LIKE_A_LABEL = re.compile(r"m\d+\b")


def speech_entries(item: Item, part: Part, said: Kind, closely: bool, longest: int) -> Iterator[DigestEntry]:
    """`said` is the kind of the agent's words. Of a text over `longest` characters, a sample is read.

    Unless it is read `closely`, only the ends and the rules of a user's long message are kept.
    """
    for voice in voices(item, part):
        entry = DigestEntry(span_of(item.id), part.source, "harness" if voice.injected else part.role)
        attached = "" if voice.injected else attachments(item, part)
        kind = Kind.TYPED if attached and entry.role == "user" else Kind.LABEL
        entry.head = Statement(f"{voice.speaker}: {attached}".rstrip(), kind, entry)
        text = voice.text
        if len(text) > longest:
            text, entry.is_partial = Extract(text, longest, {}, rules=True).text(longest) or GAP, True
        # An agent with structured output speaks in JSON.
        document = parsed_json(text) if entry.role == "assistant" else None
        if isinstance(document, dict) and [type(value) for value in document.values()] == [str]:
            read_words(entry, next(iter(document.values())), said)
        elif document:
            entry.body = statements_of(entry, lines_in(text), said)
        else:
            read_words(entry, text, said)
        if entry.role == "user" and not closely:
            keep_only(entry, [each for each in entry.body if _outlasts_its_message(each)])
        if entry.body or attached:
            yield entry


def _outlasts_its_message(statement: Statement) -> bool:
    return statement.kind is Kind.TYPED or (statement.kind is Kind.SPEC and statement.is_rule)


def keep_only(entry: DigestEntry, statements: Sequence[Statement]) -> None:
    """Forgets the rest of the body but for what these need, so that later cuts have less to compare."""
    body = without_the_rest(entry.body, statements, entry)
    entry.is_partial |= body != entry.body
    entry.body = body


def without_the_rest(
    all_of: Sequence[Statement], wanted: Sequence[Statement], entry: DigestEntry
) -> list[Statement]:
    """The wanted statements and what they need, with a gap for each run of the others."""
    kept, pending = set[Statement](), list(wanted)
    while pending:
        if (statement := pending.pop()) not in kept:
            kept.add(statement)
            pending += statement.needs
    runs = itertools.groupby(all_of, kept.__contains__)
    return [each for is_kept, run in runs for each in (run if is_kept else [gap_in(entry)])]


def gap_in(entry: DigestEntry) -> Statement:
    """Stands for text that was left out. It is never chosen, so the digest marks a gap in its place."""
    return Statement(GAP, Kind.LABEL, entry)


def read_words(entry: DigestEntry, text: str, said: Kind = Kind.REPORT) -> None:
    sentences = read_prose(text, word_for_word=entry.role != "assistant")
    if entry.role == "assistant":
        kinds = [Kind.OUTPUT if sentence.is_code else said for sentence in sentences]
    elif entry.role == "user" and len(text) > TYPED:
        kinds = _kinds_in_a_long_message(sentences)
    else:
        kinds = [Kind.TYPED if entry.role == "user" else Kind.LOADED] * len(sentences)
    for sentence, kind in zip(sentences, kinds, strict=True):
        needs = [entry.head] if sentence.under is None else [entry.body[sentence.under]]
        is_gap = entry.is_partial and GAP_LINE.fullmatch(sentence.text)
        statement = Statement(sentence.text, kind, entry, _separator(entry, sentence), needs)
        entry.body.append(gap_in(entry) if is_gap else statement)
    if entry.role == "user":
        _keep_lists_whole(entry, sentences)


def _kinds_in_a_long_message(sentences: Sequence[Sentence]) -> list[Kind]:
    """The user's own words are its two ends and any prose amid logs, code or data. Much prose is a spec."""
    shapes = [shape_of(sentence.text) for sentence in sentences]
    times = collections.Counter(shapes)
    unlike = {place for place, s in enumerate(sentences) if not s.is_code and times[shapes[place]] < ALIKE}
    prose = {place for place, s in enumerate(sentences) if not s.is_code and is_prose(s.text)}
    prose_length = sum(len(sentences[place].text) for place in prose)
    is_mostly_prose = 2 * prose_length > sum(len(sentence.text) for sentence in sentences)
    kinds = [Kind.SPEC if is_mostly_prose else Kind.PASTED] * len(sentences)
    is_much = sum(len(sentences[place].text) for place in prose & unlike) > TYPED
    for place in prose & unlike:
        kinds[place] = Kind.SPEC if is_much else Kind.TYPED
    for place in {0, len(sentences) - 1} & unlike:
        kinds[place] = Kind.TYPED
    return kinds


def _keep_lists_whole(entry: DigestEntry, sentences: Sequence[Sentence]) -> None:
    """An opening such as "Delete none of these:" says nothing without its list."""
    listed: dict[int, list[Statement]] = collections.defaultdict(list)
    for statement, sentence in zip(entry.body, sentences, strict=True):
        if sentence.is_item and sentence.under is not None and sentences[sentence.under].text[-1] in ":：":
            listed[sentence.under].append(statement)
    for opening, items in listed.items():
        if length_of(items) <= PIECE:
            entry.body[opening].needs += items


def _separator(entry: DigestEntry, sentence: Sentence) -> str:
    """The user's words keep their layout, unless a line could pass for another speaker's."""
    if not entry.body:
        return " " if entry.role != "harness" else QUOTE
    if "\n" not in sentence.spacing:
        return sentence.spacing[:2]
    if entry.role == "user" and not _LIKE_A_LABEL.match(sentence.text):
        return sentence.spacing if len(sentence.spacing) <= LINE else "\n"
    return QUOTE
