"""Links what people and the agent said to each other: a reply to its question, a request to its ending."""

import collections
import itertools
import re
from collections.abc import Sequence

from turnbudget.harness.search import function_words
from turnbudget.policies._handover.statements import Entry, Kind, Statement
from turnbudget.policies._text.prose import is_question
from turnbudget.policies._text.values import is_amount, values_in

# Lengths in characters.
BRIEF_REPLY = 100  # it means little without what it answers
BARE_OPENING = 16  # a longer reply that opens so tersely chooses or approves, even if nothing was asked
BRIEF_MESSAGE = 300  # of the agent's; it is needed whole
OFFER = 500  # of the options or the steps that a brief reply chooses from or approves
OPENING = 40  # of a longer message, this much says how a request ended
ACCOUNT = 300  # or this much, if it gives an account of work done and asks nothing

ANSWERED = 3.0  # the emphasis of a message that the user went on to approve or choose from
WHILE_WAITING = 8  # messages that may stand between a question and its answer
# The share of its words that a sentence has in common with one that restates it. The agent's own later
# words seldom contradict its earlier ones, so they must be more alike.
USER_ALIKE, AGENT_ALIKE = 0.33, 0.6
RARE = 3  # a word in so few sentences says what they are about

_ITEM_LABEL = re.compile(r"\W*(\w{1,3})[.)）、]")


def link_replies(entries: Sequence[Entry]) -> None:
    """Links each message of the user's to the agent's message just before it."""
    spoken = [entry for entry in entries if entry.role in ("user", "assistant") and entry.body]
    for message, reply in itertools.pairwise(spoken):
        # A harness may put a message of its own between them, and the agent may work on while it waits.
        between = reply.item.position[0] - message.item.position[0] - len(message.item.messages)
        is_next = between <= (WHILE_WAITING if message.body and is_question(message.body[-1].text) else 1)
        if (message.role, reply.role) == ("assistant", "user") and is_next:
            _link_reply(reply, message)


def link_endings(entries: Sequence[Entry]) -> None:
    """Links each message of the user's to what came of it."""
    turns: list[tuple[Entry, list[Entry]]] = []  # each request, with what the agent then said and did
    for entry in entries:
        if entry.role == "user":
            turns.append((entry, []))
        elif turns and entry.role != "harness":
            turns[-1][1].append(entry)
    for (request, since), (later, later_since) in itertools.pairwise(turns):
        has_worked = any(entry.call for entry in since)
        if since and since[-1].call:  # the user broke in, so the last call shows how far it got
            request.head.needs.append(since[-1].head)
        is_brief = bool(later.body) and _length(later.body) <= BRIEF_REPLY
        if since and _asks(since[-1]):
            # If the agent only asked back, the request ended in the turn after.
            if is_brief and not has_worked and later_since and not _asks(later_since[-1]):
                request.head.needs += _ending(later_since)
        elif is_brief and _length(later.body) < _length(request.body) and (has_worked or not _asks(later)):
            # A "No, scrap that" names nothing of what it takes back. A question after mere talk moves on.
            request.head.needs += later.body
    for request, since in turns:
        request.head.needs += _ending(since)


def _asks(entry: Entry) -> bool:
    return not entry.call and any(is_question(statement.text) for statement in entry.body)


def _link_reply(reply: Entry, message: Entry) -> None:
    questions = [statement for statement in message.body if is_question(statement.text)]
    opening, is_brief = reply.body[0], _length(reply.body) <= BRIEF_REPLY
    answered = questions[-1:]
    if is_brief or len(opening.text) <= (BRIEF_REPLY / 2 if questions else BARE_OPENING):
        is_long = _length(message.body) > BRIEF_MESSAGE
        answered = (
            [*(questions[-2:] or message.body[-1:]), *_offer(message, reply)] if is_long else message.body
        )
    # The later sentences of a longer reply speak for themselves.
    (reply.head if is_brief else opening).needs += answered
    if len(opening.text) <= BRIEF_REPLY and not _asks(reply):
        for statement in message.body:
            statement.emphasis *= ANSWERED
    for question in questions:  # or it would look unanswered
        question.needs.append(opening)


def _offer(message: Entry, reply: Entry) -> list[Statement]:
    """The items of a message's lists: any that the reply names, then numbered ones, then those with values.

    Where it asks something and has no list, its last sentences.
    """
    said = set(re.findall(r"\w+", reply.body[0].text))

    def rank(item: Statement) -> tuple[bool, bool, bool]:
        label = _ITEM_LABEL.match(item.text)
        return not (label and label[1] in said), not label, not values_in(item.text)

    items = sorted((each for each in message.body if each.sentence and each.sentence.is_item), key=rank)
    if not items and _asks(message):
        items = message.body[::-1]
    lengths = itertools.accumulate(len(item.text) for item in items)
    return [item for item, length in zip(items, lengths, strict=True) if length <= OFFER]


def _ending(turn: Sequence[Entry]) -> list[Statement]:
    """The opening of what the agent last told the user in a turn."""
    report = next(
        (entry for entry in reversed(turn) if entry.role == "assistant" and not entry.item.calls), None
    )
    if report is None:
        return []
    said = [statement for statement in report.body if not is_question(statement.text)] or report.body
    is_account = _length(said) <= BRIEF_MESSAGE or any(entry.call for entry in turn)
    enough = ACCOUNT if is_account and not _asks(report) else OPENING
    return [each for place, each in enumerate(said[:8]) if _length(said[:place]) < enough] or [report.head]


def link_restatements(entries: Sequence[Entry]) -> None:
    """A sentence needs the last later one on the same matter, which may correct or withdraw it.

    Only the user can replace the user's word.
    """
    spoken = [s for entry in entries for s in entry.body if s.kind in (Kind.USER, Kind.REPORT, Kind.REMARK)]
    for speakers in ({Kind.USER}, {Kind.REPORT, Kind.REMARK}):
        said = [statement for statement in spoken if statement.kind in speakers]
        words = {statement: set(statement.terms) - function_words() for statement in said}
        holders: dict[str, list[int]] = collections.defaultdict(list)
        for place, statement in enumerate(said):
            for word in words[statement]:
                holders[word].append(place)
        least_share = USER_ALIKE if Kind.USER in speakers else AGENT_ALIKE
        for place, statement in enumerate(said):
            rare = [holders[word] for word in words[statement] if len(holders[word]) <= RARE]
            shared = collections.Counter(other for places in rare for other in places if other > place)
            alike = [
                other
                for other, count in shared.items()
                if count >= max(2, least_share * len(words[statement]))
                and said[other].entry is not statement.entry
            ]
            if alike:
                statement.needs.append(said[max(alike)])


def link_corrected_values(entries: Sequence[Entry]) -> None:
    """A value that the user gave needs the last other one of its form: a phone number, a date, an address."""
    latest: dict[str, tuple[str, Statement]] = {}
    for entry in reversed(entries):
        said = [statement for statement in entry.body if statement.kind is Kind.USER]
        given = [
            (_form(v), v, each) for each in said for v in sorted(values_in(each.text)) if not is_amount(v)
        ]
        for form, value, statement in given:
            if form in latest and latest[form][0] != value:
                statement.needs.append(latest[form][1])
        for form, value, statement in given:
            latest.setdefault(form, (value, statement))


def _form(value: str) -> str:
    return "@" if "@" in value else re.sub(r"\d", "0", value)


def _length(statements: Sequence[Statement]) -> int:
    return sum(len(statement.text) for statement in statements)
