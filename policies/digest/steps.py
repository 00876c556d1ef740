"""Reads a call and its result into statements: what the call did, how it ended, and what the agent was told.

No tool is known by its name. Everything here goes by the form of the arguments and of the result.
"""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from turnbudget.harness.conversation.items import Call, Item, Part, span_of
from turnbudget.harness.formats.native import texts_in
from turnbudget.harness.text import single_spaced
from turnbudget.policies.digest.lines import GAP, QUOTE, Line, lines_in
from turnbudget.policies.digest.speech import ALIKE, keep_only, read_words, without_the_rest
from turnbudget.policies.digest.statements import TOLD, DigestEntry, Kind, Statement, length_of, statements_of
from turnbudget.policies.shared.english import is_error
from turnbudget.policies.shared.prose import LINE, PAGE, SHORT, is_list_item, is_prose, is_question, shape_of
from turnbudget.policies.shared.quoting import arguments_of, described, is_long
from turnbudget.policies.shared.speakers import attachments, notices_after
from turnbudget.policies.shared.values import is_id_key, is_status_key, names_in, values_in
from turnbudget.policies.shrink.extracts import is_large, sample_of

TERSE = 120  # characters; all of so short a result is its outcome
FEW_LINES = 3  # an output's verdict is in so many last lines, and a log's news in so many unusual ones

# The names under which agents' instructions and plans are kept, across clients.
_PLAN_FILE = re.compile(r"(?i:\bplan|\bplans/[^/ ]+)\.md\b")
_INSTRUCTION_FILE = re.compile(
    r"(?:\b(?:AGENTS?|CLAUDE|GEMINI|SKILL)(?:\.\w+)?|(?i:instructions|rules/[^/ ]+))\.md\b"
    rf"|\.mdc\b|\.[a-z]+rules\b|{_PLAN_FILE.pattern}"
)
_DIFF = re.compile(r"^@@", re.MULTILINE)
_COMMAND = re.compile(r" --?\w|&&|<<|\*\*\*")
_MARKDOWN = re.compile(r"(?:^|[\t→])(?:#{1,3} \w|description: )", re.MULTILINE)
_CHECKBOX = re.compile(r"\[[ xX]\]")
_ESCAPE = re.compile(r"\\[nrt]")
_INSET = re.compile(r"\s|\d+(?:[\t→]|: )")  # an indented or numbered line is of a listing, and no verdict
_OPENING_TAG = re.compile(r"<[\w-]+>")
_NO_ERROR = re.compile(r"<(\w*(?:code|status)\w*)>0</\1>")
_FAILED_FIELD = re.compile(
    r"\b(?:(?:success|ok)=false|errors?=(?!null|false|0\b|\"\"|\[\]|\{\}))|^errors?(?: \(.*\))?:",
    re.IGNORECASE,
)
# One line that starts with # may be a heading, but three in a row are a comment.
_CODE_COMMENT = re.compile(r"""^(?:r?(?:"{3}|'{3})|/[/*]|(?:#(?!#).*\n){3})""", re.MULTILINE)
_COMMENT = re.compile(r"#|//|/\*|\*|--|;|<!--")
_TIME = re.compile(r".{0,16}?\d\d:\d\d")


class HowToRead(NamedTuple):
    """How a call is read."""

    closely: bool  # otherwise only its outcome and what the agent was told are kept
    is_kept: bool  # the user has said that this tool's results are told
    asked: Mapping[str, float]  # weighted texts. The sample of a large result holds their matches.


def call_entries(item: Item, part: Part, call: Call, how: HowToRead) -> Iterator[DigestEntry]:
    """The call with its result, and then each notice that was added to the end of that result."""
    entry = DigestEntry(span_of(item.id), part.source, "tool", call, is_error=part.failed)
    arguments = arguments_of(call)
    result, notices = notices_after(part.text)
    naming = _read_arguments(entry, call, arguments, how)
    _read_result(entry, result, arguments, naming, how)
    if attached := attachments(item, part):
        entry.body.append(Statement(attached, Kind.OUTCOME, entry, QUOTE, [entry.head]))
        entry.head.needs.append(entry.body[-1])
    _note_what_is_told(entry, arguments, naming)
    entry.may_change |= entry.is_short
    if entry.may_change:
        entry.named = entry.subjects | names_in(_ESCAPE.sub(" ", call.arguments[:PAGE]))
    if not how.closely:
        _forget_details(entry)
    yield entry
    for notice in notices:
        added = DigestEntry(entry.span, part.source, "harness", is_in_result=True)
        added.head = Statement(f"{notice.speaker}:", Kind.LABEL, added)
        read_words(added, notice.text)
        yield added


def _read_arguments(entry: DigestEntry, call: Call, arguments: dict[str, Any], how: HowToRead) -> list[str]:
    """Returns the short texts among them, which say what the call is about."""
    long = {name for name, value in arguments.items() if is_long(value)}
    if is_large(call.arguments):
        lines = lines_in(sample_of(call.arguments, {}), is_sample=True)
    else:
        # A short text that a long one edits is quoted by lines too, so that the two can be compared.
        words = {word for name in long for word in str(arguments[name]).split()}
        long |= {name for name, value in arguments.items() if long and _is_edited(value, words)}
        lines = lines_in({name: value for name, value in arguments.items() if name in long})
    entry.head = Statement(described(call.name, arguments, only_measured=long), Kind.CALL, entry)
    entry.arguments, entry.may_change = statements_of(entry, lines, Kind.OUTPUT), bool(long)
    naming = [value for name, value in arguments.items() if name not in long and isinstance(value, str)]
    if not naming:  # a script's first line says what it does, and a patch names its file in the next
        first = [each for each in entry.arguments if each.kind is not Kind.LABEL][:2]
        opening = first if len(first) == 2 and first[1].values and not first[0].values else first[:1]
        _mark(opening, Kind.CALL)
        entry.head.needs += opening
        naming = [each.text for each in opening]
    entry.subjects = frozenset(name for value in naming for name in names_in(value))
    return naming


def _is_edited(value: Any, words: set[str]) -> bool:
    own = value.split() if isinstance(value, str) else []
    return len(own) > 1 and ("\n" in value or (words.issuperset(own[1:-1]) and not is_prose(value)))


def _read_result(
    entry: DigestEntry, text: str, arguments: dict[str, Any], naming: list[str], how: HowToRead
) -> None:
    """Fills in the entry's body, and what its head needs of it."""
    names_instructions = any(map(_INSTRUCTION_FILE.search, naming))
    is_instruction_file = names_instructions and not (entry.arguments or _DIFF.search(text))
    is_markdown = bool(_MARKDOWN.search(text, 0, LINE))
    # Such a call gives another agent its task, or asks for a skill or a report by its name or id.
    is_task = _gives_a_task(entry, naming)
    is_request = is_task or not any(re.search(r"[\s/.]", name) for name in naming)
    may_be_told = how.is_kept or is_instruction_file or is_markdown or is_request
    is_small = len(text) <= (PAGE if text[:1] in "{[" else SHORT)
    if is_large(text) and (how.closely or how.is_kept):
        lines, entry.is_partial = lines_in(sample_of(text, how.asked), is_sample=True), True
    elif is_large(text) or not (how.closely or may_be_told or is_small):
        lines, entry.is_partial = _ends(text), True
    else:
        lines = lines_in(text)
    body = entry.body = _without_wrapping(statements_of(entry, lines, Kind.OUTPUT))
    if body and not body[0].line.path:
        _drop_echo(entry, arguments)
    length = len(text) if entry.is_partial else length_of(body)
    in_words = not entry.is_partial and (may_be_told or length <= PAGE) and _is_in_words(body)
    entry.is_short, entry.verdict, failures = length <= SHORT, _verdict(body), _failures(body)
    entry.failed = entry.is_error or bool(failures)

    is_skill = in_words and is_markdown and is_request and not is_task
    has_rules = in_words and is_markdown and sum(each.is_rule for each in body) >= FEW_LINES
    if how.is_kept or is_skill or (is_instruction_file and (is_markdown or in_words) and not entry.is_error):
        _mark(body, Kind.LOADED)
    elif has_rules or (in_words and is_request and not entry.is_short):
        _mark(body, Kind.DELEGATED)
    elif entry.is_short or (in_words and length <= PAGE):
        _mark(body, Kind.OUTCOME)
    else:
        _mark([*entry.verdict, *_logged_errors(body), *_named_rows(entry, how.asked)], Kind.OUTCOME)
    if in_words:
        _join_wrapped_lines(body)
    elif not any(each.kind in TOLD for each in body):
        # The comment that opens a source file is its licence more often than not.
        comment = list(itertools.takewhile(lambda statement: _COMMENT.match(statement.text), body))
        _mark(comment if len(comment) < len(body) else [], Kind.LABEL)

    if length <= TERSE or (entry.is_short and (in_words or entry.is_error)):
        entry.head.needs += body
    else:
        entry.head.needs += [*failures, *_telling_lines(entry)]


def _mark(statements: Sequence[Statement], kind: Kind) -> None:
    for statement in statements:
        statement.kind = kind if statement.kind is not Kind.LABEL else Kind.LABEL


def _ends(text: str) -> tuple[Line, ...]:
    """The first line and the last few, which is where a result says how it ended."""
    opening, closing = text[:LINE].lstrip().splitlines()[:1], text[-SHORT:].rstrip().splitlines()[1:]
    first, last = (
        [Line(single_spaced(line), indent=int(bool(_INSET.match(line)))) for line in lines if line.strip()]
        for lines in (opening, closing[-FEW_LINES - 1 :])
    )
    return (*first, Line(GAP, is_label=True), *last)


def _forget_details(entry: DigestEntry) -> None:
    needed = entry.head.needs
    if not (entry.plan or any(each.kind in TOLD for each in entry.arguments)):
        changed = [each for side in edited_lines(entry) for each in side[:1]]
        entry.arguments = without_the_rest(entry.arguments, [*needed, *changed], entry)
    keep_only(entry, [*needed, *(each for each in entry.body if each.kind not in (Kind.OUTPUT, Kind.LABEL))])


def edited_lines(entry: DigestEntry) -> list[list[Statement]]:
    """If a call holds two texts, as an edit does, the lines of each that the other lacks."""
    texts: dict[str, list[Statement]] = collections.defaultdict(list)
    for statement in entry.arguments:
        if statement.kind is not Kind.LABEL and not statement.line.fields:
            texts[statement.line.path].append(statement)
    if len(texts) != 2 or entry.plan:
        return []
    shared = set.intersection(*({statement.text for statement in side} for side in texts.values()))
    return [[statement for statement in side if statement.text not in shared] for side in texts.values()]


def _is_in_words(statements: Sequence[Statement]) -> bool:
    """Whether most of the text is written for a reader. A table of descriptions is data."""
    prose = 0
    for statement in statements:
        if not (statement.line.fields and statement.line.under):
            texts = [value for _, value in statement.line.fields] or [statement.text]
            prose += sum(len(text) for text in texts if is_prose(text))
    opening = "".join(f"{each.text}\n" for each in statements[: 3 * FEW_LINES])  # a harness's may come first
    return 2 * prose > length_of(statements) and not _CODE_COMMENT.search(opening)


def _names_a_thing(naming: Sequence[str]) -> bool:
    return any(values_in(name) for name in naming if " " not in name)


def _gives_a_task(entry: DigestEntry, naming: Sequence[str]) -> bool:
    """Whether its long argument is written for a reader, and is no command or patch with some words in it.

    Where no argument is long, a whole sentence will do.
    """
    if not entry.arguments:
        has_sentence = any(is_prose(text) and text.endswith((".", "。")) for text in naming)
        return has_sentence and not (_names_a_thing(naming) or any(map(_COMMAND.search, naming)))
    opening = next(
        (each.text for each in entry.arguments if not (each.line.is_label or each.line.fields)), ""
    )
    return not (_names_a_thing(naming) or _COMMAND.search(opening)) and _is_in_words(entry.arguments)


def _note_what_is_told(entry: DigestEntry, arguments: dict[str, Any], naming: Sequence[str]) -> None:
    """Marks a plan or another agent's task in the arguments, and a user's answer in the result."""
    may_ask_or_plan = entry.is_short and entry.call and not is_large(entry.call.arguments)
    texts = texts_in(arguments) if may_ask_or_plan else []
    acts = _names_a_thing(naming) or any(map(_COMMAND.search, naming[:1]))  # so it is not the user's reply
    if not (entry.failed or acts) and any(is_question(text[-2:]) for text in texts):
        # A question that gets a short reply was most likely put to the user, whatever the tool is called.
        repeats_questions = any(is_question(word) for each in entry.body for word in each.text.split())
        _mark(entry.body, Kind.TYPED)
        for statement in () if repeats_questions else entry.body:
            statement.needs += entry.arguments
        return
    entry.plan = _things_to_do(arguments, texts, naming)
    is_one_text = len({each.line.path for each in entry.arguments}) == 1
    if entry.plan or (is_one_text and _names_a_thing(naming) and any(map(_PLAN_FILE.search, naming))):
        _mark([entry.head, *entry.arguments], Kind.LOADED)
    elif _gives_a_task(entry, naming):
        _mark(entry.arguments, Kind.DELEGATED)


def _things_to_do(arguments: dict[str, Any], texts: Sequence[str], naming: Sequence[str]) -> frozenset[str]:
    """The items of a list of phrases that is about no one file or id, or of any list with checkboxes."""
    pages = [text.splitlines() for text in texts if "\n" in text]
    # Two texts are an edit. A command or a patch may hold a list too.
    lines = pages[0] if len(pages) == 1 and not _COMMAND.search(pages[0][0]) else []
    items = list(filter(is_list_item, lines))
    if sum(bool(_CHECKBOX.search(item[:12])) for item in items) >= 2:
        return frozenset(_CHECKBOX.sub("", item) for item in items)
    if not texts or _names_a_thing(naming):
        return frozenset()
    items += (text for value in arguments.values() if isinstance(value, list) for text in texts_in(value))
    phrases = frozenset(item for item in items if is_prose(item) and not is_question(item))
    return phrases if len(phrases) >= 2 else frozenset()


def _verdict(body: Sequence[Statement]) -> list[Statement]:
    """The last lines of a text result, unless they are code or the last of many alike."""
    last = [
        each for each in body[-FEW_LINES:] if not (each.line.fields or each.line.under or each.line.indent)
    ]
    last = [s for s in last if " " in s.text and s.text[-1] not in "{}(;:," and "(" not in s.text[:20]]
    return [each for each in _odd_lines(body) if each in last] if last else []


def _odd_lines(body: Sequence[Statement]) -> list[Statement]:
    """The lines that are not one of many alike."""
    shapes = [shape_of(statement.text) for statement in body]
    times = collections.Counter(shapes)
    return [
        s for s, shape in zip(body, shapes, strict=True) if times[shape] < ALIKE and s.kind is not Kind.LABEL
    ]


def _logged_errors(body: Sequence[Statement]) -> list[Statement]:
    """The last error of each kind in a log, which is a text whose lines mostly start with a time."""
    timed = [statement for statement in body if _TIME.match(statement.text)]
    if 2 * len(timed) <= len(body):
        return []
    return list({shape_of(each.text): each for each in timed if is_error(each.text)}.values())


def _named_rows(entry: DigestEntry, asked: Mapping[str, float]) -> list[Statement]:
    """Among thousands of rows alike, those with an id that was asked about are what the call was for."""
    named = names_in(max(asked, key=asked.__getitem__)) if asked and entry.is_partial else set()
    holders = ([each for each in entry.body if name in each.values] for name in named)
    rows = [row for found in holders if len(found) <= FEW_LINES for row in found]
    entry.head.needs += rows[:FEW_LINES]
    return rows


def _telling_lines(entry: DigestEntry) -> list[Statement]:
    """What says how a call ended, in a result that is too long to be needed whole."""
    body, first = entry.body, entry.body[0]
    if first.line.fields:  # a document's own fields say what state it is in
        own = [statement for statement in body if statement.line.fields and not statement.line.path]
        has_status = any(is_status_key(key) for key, _ in first.line.fields)
        if entry.is_error or (own and (has_status or len(first.text) <= TERSE)):
            return [first]
        return own if entry.is_short else []
    odd = _odd_lines(body)
    said = [statement for statement in odd if is_prose(statement.text)] if entry.is_short else []
    if entry.is_error:
        said = [statement for statement in odd if is_error(statement.text) or is_prose(statement.text)]
        return [each for each in (first, *said[-FEW_LINES:], body[-1]) if each.text != GAP]
    is_a_log = 2 * len(odd) < len(body) and not any(each.line.under or each.line.fields for each in body)
    if is_a_log and len(odd) > FEW_LINES:
        odd = [statement for statement in odd if is_prose(statement.text)]
    return odd if is_a_log and len(odd) <= FEW_LINES else said[:FEW_LINES]


def _drop_echo(entry: DigestEntry, arguments: dict[str, Any]) -> None:
    """An object that was fetched by its id or its name need not repeat it.

    If it has parts of its own, its status then stands alone and its other fields compete with those.
    """
    first = entry.body[0]
    fields, given = first.line.fields, {str(value) for value in arguments.values() if not is_long(value)}
    echo = next((f for f in fields if f[1] in given and (is_id_key(f[0]) or f is fields[0])), None)
    if echo is None or len(fields) == 1:
        return
    status = [field for field in fields if is_status_key(field[0]) and field is not echo]
    others = [field for field in fields if field not in (echo, *status)]
    has_parts = any(statement.line.path for statement in entry.body)
    groups = [status, others] if status and others and has_parts else [[*others, *status]]
    lines = [
        first.line._replace(fields=tuple(group), text=", ".join("=".join(f) for f in fields if f in group))
        for group in groups
    ]
    first.text, first.line = lines[0].text, lines[0]
    entry.body[1:1] = statements_of(entry, [line._replace(under=()) for line in lines[1:]], first.kind)


def _without_wrapping(lines: Sequence[Statement]) -> list[Statement]:
    """Without the tags that a harness puts around a result, and its word that the exit code was zero."""
    tagged = [line.text for line in lines if line.text.startswith("<")]
    tags = {text[1:] for text in tagged if _OPENING_TAG.fullmatch(text)} & {text[2:] for text in tagged}
    wrapping = {start + tag for tag in tags for start in ("<", "</")} | set(
        filter(_NO_ERROR.fullmatch, tagged)
    )
    return [line for line in lines if line.text not in wrapping]


def _failures(body: Sequence[Statement]) -> list[Statement]:
    """The lines that say that the call failed. One in the midst of a result may be what it fetched."""
    for place, statement in enumerate(body[:FEW_LINES]):
        if (statement.line.fields or statement.line.path) and _FAILED_FIELD.search(statement.text):
            lines = 2 if statement.kind is Kind.LABEL else 1  # a label says nothing without its first line
            return list(body[place : place + lines])
    ends = (s for s in (*body[: -FEW_LINES - 1 : -1], *body[:1]) if not (s.line.fields or s.line.indent))
    return list(itertools.islice((s for s in ends if is_error(s.text)), 1))


def _join_wrapped_lines(body: Sequence[Statement]) -> None:
    """The lines of one sentence are shown together."""
    for line, following in itertools.pairwise(body):
        if len(line.text) > 50 and line.text[-1] not in ".!?:" and following.text[0].islower():
            line.needs.append(following)
            following.needs.append(line)
