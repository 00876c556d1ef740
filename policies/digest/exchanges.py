"""Links what people and the agent said to each other: a reply to its question, a request to its ending."""

import collections
import itertools
import re
from collections.abc import Sequence

from turnbudget.harness.text import function_words
from turnbudget.policies.digest.statements import DigestEntry, Kind, Links, Statement, length_of
from turnbudget.policies.shared.prose import PIECE, RARE, is_list_item, is_question
from turnbudget.policies.shared.values import is_amount

# Lengths in characters.
BRIEF_REPLY = 100  # a reply this short means little without what it answers
BRIEF_MESSAGE = 300  # an agent's message this short is quoted whole, and a longer one up to this length
OPENING = 40  # the start of a message, which says how a request ended or which option is chosen

WHILE_WAITING = 8  # messages that may stand between a question and its answer

_ITEM_LABEL = re.compile(r"\W*(\w{1,3})[.)）、]")


def link_exchanges(entries: Sequence[DigestEntry], links: Links) -> None:
    link_replies(entries, links)
    _link_endings(entries, links)
    # Only the user can replace the user's word. The agent seldom contradicts itself, so it needs more.
    _link_restatements([s for entry in entries for s in entry.told.get(Kind.TYPED, ())], 1 / 3, links)
    said = [
        s for entry in entries if entry.role == "assistant" for s in entry.body if s.kind is not Kind.OUTPUT
    ]
    _link_restatements(said, 3 / 5, links)
    _link_corrected_values(entries, links)


def link_replies(entries: Sequence[DigestEntry], links: Links) -> None:
    """Links each message of the user's to the agent's message just before it."""
    spoken = [entry for entry in entries if entry.role in ("user", "assistant") and entry.body]
    for message, reply in itertools.pairwise(spoken):
        if (message.role, reply.role) == ("assistant", "user"):
            # A harness may put a message of its own between them, and the agent may work on while it waits.
            between = reply.span.start - message.span.stop
            if between <= (WHILE_WAITING if is_question(message.body[-1].text) else 1):
                _link_reply(reply, message, links)


def _link_reply(reply: DigestEntry, message: DigestEntry, links: Links) -> None:
    questions = [statement for statement in message.body if is_question(statement.text)]
    opening, is_brief = reply.body[0], length_of(reply.body) <= BRIEF_REPLY
    answered = questions[-1:]
    # A longer reply that opens tersely chooses or approves, even if nothing was asked.
    if is_brief or len(opening.text) <= (OPENING if questions else OPENING / 2):
        answered = message.body
        if length_of(message.body) > BRIEF_MESSAGE:
            answered = [*(questions[-2:] or message.body[-1:]), *_offer(message, reply)]
    # The later sentences of a longer reply speak for themselves.
    links.needs[reply.head if is_brief else opening] += answered
    for question in questions:  # without its reply, a question would look unanswered
        links.needs[question].append(opening)


def _offer(message: DigestEntry, reply: DigestEntry) -> list[Statement]:
    """The items of a message's lists: any that the reply names, then numbered ones, then those with values.

    Where it asks something and has no list, its last sentences.
    """
    said = set(re.findall(r"\w+", reply.body[0].text))

    def rank(item: Statement) -> tuple[bool, bool, bool]:
        label = _ITEM_LABEL.match(item.text)
        return not (label and label[1] in said), not label, not item.values

    items = sorted((each for each in message.body if is_list_item(each.text)), key=rank)
    if not items and _asks(message):
        items = message.body[::-1]
    lengths = itertools.accumulate(len(item.text) for item in items)
    return [item for item, length in zip(items, lengths, strict=True) if length <= PIECE]


def _link_endings(entries: Sequence[DigestEntry], links: Links) -> None:
    """Links each message of the user's to what came of it."""
    # Each request, with what the agent then said and did.
    turns: list[tuple[DigestEntry, list[DigestEntry]]] = []
    for entry in entries:
        if entry.role == "user":
            turns.append((entry, []))
        elif turns and entry.role != "harness":
            turns[-1][1].append(entry)
    for (request, since), (later, later_since) in itertools.pairwise(turns):
        has_worked, needs = any(entry.call for entry in since), links.needs[request.head]
        # If the user broke in, the last call shows how far the work got. A mere prohibition asks for none.
        if since and since[-1].call and not all(each.is_rule for each in request.body):
            needs.append(since[-1].head)
        is_brief = bool(later.body) and length_of(later.body) <= BRIEF_REPLY
        if since and _asks(since[-1]):
            # If the agent only asked back, the request ended in the turn after.
            if is_brief and not has_worked and later_since and not _asks(later_since[-1]):
                needs += _ending(later_since)
        elif (
            is_brief and length_of(later.body) < length_of(request.body) and (has_worked or not _asks(later))
        ):
            # A "No, scrap that" names nothing of what it takes back. A question after mere talk moves on.
            needs += later.body
    for request, since in turns:
        links.needs[request.head] += _ending(since)


def _asks(entry: DigestEntry) -> bool:
    return not entry.call and any(is_question(statement.text) for statement in entry.body)


def _ending(turn: Sequence[DigestEntry]) -> list[Statement]:
    """The opening of what the agent last told the user in a turn."""
    report = next((entry for entry in reversed(turn) if entry.is_report), None)
    if report is None:
        return []
    said = [statement for statement in report.body if not is_question(statement.text)] or report.body
    is_account = length_of(said) <= BRIEF_MESSAGE or any(entry.call for entry in turn)
    enough = BRIEF_MESSAGE if is_account and not _asks(report) else OPENING
    lengths_before = itertools.accumulate((len(each.text) for each in said), initial=0)
    return [each for each, before in zip(said, lengths_before, strict=False) if before < enough]


def _link_restatements(said: Sequence[Statement], least_share: float, links: Links) -> None:
    """A sentence needs the last later one with `least_share` of its words, which may overrule it."""
    words = [set(statement.terms) - function_words() for statement in said]
    holders: dict[str, list[int]] = collections.defaultdict(list)
    for place, own in enumerate(words):
        for word in own:
            holders[word].append(place)
    shared = collections.Counter(
        pair
        for places in holders.values()
        if len(places) <= RARE
        for pair in itertools.combinations(places, 2)
    )
    last_alike = {
        place: other
        for (place, other), count in sorted(shared.items())
        if count >= max(2, least_share * len(words[place])) and said[other].entry is not said[place].entry
    }
    for place, other in last_alike.items():
        links.needs[said[place]].append(said[other])


def _link_corrected_values(entries: Sequence[DigestEntry], links: Links) -> None:
    """A value that the user gave needs the last other one of its form: a phone number, a date, an address."""
    latest: dict[str, tuple[str, Statement]] = {}
    for entry in reversed(entries):
        given = [
            ("@" if "@" in value else re.sub(r"\d", "0", value), value, statement)
            for statement in entry.told.get(Kind.TYPED, ())
            for value in sorted(statement.values)
            if not is_amount(value)
        ]
        for form, value, statement in given:
            if form in latest and latest[form][0] != value:
                links.needs[statement].append(latest[form][1])
        for form, value, statement in given:
            latest.setdefault(form, (value, statement))
