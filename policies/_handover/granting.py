"""What is granted room before anything competes for it."""

import collections
from collections.abc import Sequence

from turnbudget.harness.conversation.items import span_of
from turnbudget.harness.search import terms
from turnbudget.policies._handover.choosing import Selection
from turnbudget.policies._handover.linking.exchanges import BRIEF_REPLY
from turnbudget.policies._handover.statements import Entry, Kind, Statement
from turnbudget.policies._summaries.note import SummaryNote
from turnbudget.policies._text.english import forbids

# Shares of the room.
REVISION_SHARE = 0.2  # for what may overrule a message that stays
UPDATE_SHARE = 0.5  # for what may overrule a summary
PLAN_SHARE = 0.25
USER_SHARE = 0.5  # if all the user's words fit in it; otherwise they get the next three:
RULE_SHARE = 0.5
NEWEST_SHARE = 0.15
UNUSUAL_SHARE = 0.1
ACTION_SHARE = 0.15


def grant_required_context(selection: Selection, entries: Sequence[Entry]) -> bool:
    """Shows what the rest of the request would mislead without. False if it does not all fit."""
    certain: list[Statement] = []
    guessed: list[Statement] = []  # that a sentence of the user's overrules an earlier one is a guess
    for entry in reversed(entries):
        for statement in (each for each in entry.statements if each.shown and not entry.is_choosable):
            for need in statement.needs:
                (guessed if statement.kind is need.kind is Kind.USER else certain).append(need)
    allowance = REVISION_SHARE * selection.room
    for need in certain:
        selection.show([need])
    selection.show_each(guessed, allowance)
    return all(need.shown or not need.entry.is_choosable for need in (*certain, *guessed))


def grant_updates(selection: Selection, entries: Sequence[Entry], summary: SummaryNote) -> None:
    """Shows what has replaced or ended, since the summary was written, something that it speaks of."""
    mentioned = set(terms(summary.summary))
    is_later = {entry: span_of(entry.item.id).start > summary.through for entry in entries}
    summarized = (each for entry in reversed(entries) if not is_later[entry] for each in entry.statements)
    spoken_of = (each for each in summarized if not mentioned.isdisjoint(each.terms))
    updates = (need for each in spoken_of for need in each.needs if is_later[need.entry])
    selection.show_each(updates, UPDATE_SHARE * selection.room)


def grant_working_state(selection: Selection, entries: Sequence[Entry], room: int) -> None:
    """Shows the newest plans, the user's words, and the newest steps that acted or got short results.

    Each gets its share of `room`, as far as the selection has that much left.
    """
    newest_first = [entry for entry in reversed(entries) if entry.is_choosable]
    plans = (entry for entry in newest_first if entry.plan and not entry.head.outdated)
    selection.show_each((each for plan in plans for each in (plan.head, *plan.arguments)), PLAN_SHARE * room)
    _grant_users_words(selection, newest_first, room)
    actions: dict[tuple[str, str], Statement] = {}  # one of each routine
    for entry in newest_first:
        if (entry.is_short or entry.changed_record) and not entry.head.outdated:
            actions.setdefault(entry.routine, entry.head)
    selection.show_each(
        (each for head in actions.values() for each in _with_change(head)), ACTION_SHARE * room
    )


def _with_change(head: Statement) -> list[Statement]:
    """A call, and the first line that it put in if it is an edit."""
    return [head, *[each for each in head.entry.arguments if each.kind is Kind.CHANGE][:1]]


def _grant_users_words(selection: Selection, newest_first: Sequence[Entry], room: int) -> None:
    messages: dict[tuple[str, ...], list[Statement]] = {}  # by wording, so that a repeat is shown once
    for entry in newest_first:
        if said := [each for each in entry.statements if each.kind is Kind.USER and not each.outdated]:
            # The same "Yes." says something else each time.
            answered = entry.head.needs if sum(len(each.text) for each in said) <= BRIEF_REPLY else ()
            messages.setdefault(tuple(each.text for each in (entry.head, *said, *answered)), said)
    words = [each for said in messages.values() for each in said]
    if selection.show(words, reserve=selection.room - USER_SHARE * room):
        return
    selection.show_each((each for each in words if forbids(each.text)), RULE_SHARE * room)
    # With none skipped, since any of the user's messages may overrule an earlier one.
    reserve = selection.room - NEWEST_SHARE * room
    for said in messages.values():
        if not selection.show(said, reserve):
            break
    # A correction may share no word with what it corrects, but it stands out from routine requests.
    selection.show_each(_most_unusual_first(words), UNUSUAL_SHARE * room)


def _most_unusual_first(sentences: Sequence[Statement]) -> list[Statement]:
    times = collections.Counter(word for sentence in sentences for word in set(sentence.terms))

    def own_share(sentence: Statement) -> float:
        return sum(times[word] == 1 and word.isalpha() for word in sentence.terms) / (len(sentence.terms) + 3)

    return sorted(sentences, key=own_share, reverse=True)
