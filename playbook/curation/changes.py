"""Checks and makes changes to a playbook, and holds those that a model proposed until a person decides."""

import collections
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import Literal

from pydantic import BaseModel, Field

from turnbudget.harness.conversation.items import fingerprint_of
from turnbudget.harness.errors import InvalidInput
from turnbudget.playbook.document import Document, Fields, list_item
from turnbudget.playbook.entry import Entry, Tally, TypedText, free_id, scope_parts
from turnbudget.playbook.storage import Contents, records
from turnbudget.playbook.usage import HistoryKey
from turnbudget.playbook.wording import meaning, meaning_of, safety_mark


class RuleChange(BaseModel):
    """A change to the playbook, or a verdict on its entries. A merge goes into the first of its `entries`.

    One that a model made is a *proposal*: it has an `id`, and waits in the pending file for a person.
    """

    id: TypedText = ""
    action: Literal["add", "update", "merge", "retire", "helped", "harmed"]
    entries: list[TypedText] = []
    was: list[TypedText] = []  # their wording when the model read them
    rule: TypedText = ""
    scope: TypedText = ""
    grounds: TypedText
    source: TypedText = ""
    occasion: TypedText = ""  # of a verdict
    judge: TypedText = ""  # that proposed it, if one did
    newer: TypedText = ""  # the entry that contradicts the one to retire
    newer_was: TypedText = ""
    rejected: bool = Field(default=False, exclude=True)  # and kept, so that a judge does not make it again

    @property
    def leaving(self) -> list[str]:
        """The entries that it moves to the archive."""
        return {"merge": self.entries[1:], "retire": self.entries}.get(self.action, [])

    def identified(self) -> "RuleChange":
        """Named by what it would do, so that proposing it again adds nothing."""
        scope = sorted(scope_parts(self.scope))
        effect = (self.action, self.entries, meaning(self.rule), scope, self.occasion)
        return self.model_copy(update={"id": f"p-{fingerprint_of(repr(effect))[:8]}"})


def most_helpful_first(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda e: (e.pinned, e.helped - e.harmed, e.helped, e.used), reverse=True)


def dated(entry: Entry, today: date) -> Entry:
    """An entry typed without any date is new, not long unused."""
    return entry if entry.last_active else replace(entry, added=today)


def merged(entries: Sequence[Entry]) -> Entry:
    """The first with the counts of all. A rule that someone has just added again counts as new."""
    total = entries[0]
    for entry in entries[1:]:
        total = total.plus(entry.tally, entry.harmed_in_journal)
        if safety_mark(entry) and safety_mark(total) is None:  # or the merge would take its protection away
            total = replace(total, other={**total.other, "safety": True})
    freshest = max(filter(None, (entry.last_active for entry in entries)), default=None)
    return total if freshest == total.last_active else replace(total, renewed=freshest)


def check_changes(changes: Sequence[RuleChange], contents: Contents) -> None:
    """Raises `InvalidInput` unless all the changes can be made together."""
    uses = collections.Counter(name for change in changes for name in change.entries)
    if twice := [name for name, times in uses.items() if times > 1]:
        raise InvalidInput(f"{twice[0]!r:.80} is named in more than one place")
    for change in changes:
        named, action = contents.named(change.entries), change.action
        if action in ("merge", "retire") and not change.grounds:
            raise InvalidInput(f"{action} needs grounds, which the archive keeps")
        if action == "merge" and (len(named) < 2 or len({entry.reach for entry in named}) > 1):
            raise InvalidInput("a merge must name two or more entries of one scope and the same paths")
        if action == "add" and named:
            raise InvalidInput("add must name no entry")
        if action in ("update", "retire") and len(named) != 1:
            raise InvalidInput(f"{action} must name exactly one entry")
        if bool(change.rule) != (action in ("add", "update")):
            raise InvalidInput(f"{action} {'takes no' if change.rule else 'needs a'} rule")
        altered = named[1:] if action == "merge" else named  # a pinned entry may absorb others
        if pinned := [entry.id for entry in altered if entry.pinned]:
            raise InvalidInput(f"{pinned[0]} is pinned; unpin it in the file first")


def apply_changes(changes: Sequence[RuleChange], contents: Contents, today: date) -> None:
    """Checks the changes, and makes them in `contents`.

    Also folds the journal in, and writes down the id and first day of entries typed without them.
    """
    check_changes(changes, contents)
    entries = {name: dated(entry, today) for name, entry in contents.entries.items()}
    for change in changes:
        named = [entries[name] for name in change.entries]
        if change.action == "update":
            entries[named[0].id] = replace(named[0], rule=change.rule)
        elif change.action == "merge":
            entries[named[0].id] = merged(named)
    contents.update({name: entry.fields() for name, entry in entries.items()})
    heirs = {name: change.entries[0] for change in changes for name in change.leaving}
    contents.folded = {
        name: counted.fold(contents.written[heir], entries[heirs.get(heir, heir)])
        for name, (heir, counted) in contents.journalled.items()
    }
    archive(contents, changes, today)
    new = [c for c in changes if c.action == "add"]
    append(contents, [Entry("", c.rule, c.scope, added=today, other={"source": c.source}) for c in new])


def archive(contents: Contents, changes: Sequence[RuleChange], today: date) -> None:
    """Moves the entries that these changes remove to the archive, each with the grounds of its change."""
    leaving = {name: change for change in changes for name in change.leaving}
    places = {index: name for index, name in enumerate(contents.entries) if name in leaving}
    items = []
    for name, text in zip(places.values(), contents.document.excerpts(places), strict=True):
        heir, grounds = leaving[name].entries[0], leaving[name].grounds
        record = {"id": name, "retired": str(today), "grounds": grounds}
        items.append(_item(record | {"merged_into": "" if heir == name else heir, "text": text[:-1]}))
    contents.archive = contents.archive.edited(added=items)
    contents.document = contents.document.edited(removed=places)


def _item(fields: Fields) -> str:
    return list_item({key: value for key, value in fields.items() if value})


def append(contents: Contents, entries: Sequence[Entry]) -> list[str]:
    """Adds the entries under ids that no entry has or had, and returns those."""
    taken, ids, items = contents.known_ids(), [], []
    for entry in entries:
        ids.append(free_id(entry, taken))
        taken.add(ids[-1])
        items.append(_item(entry.fields() | {"id": ids[-1]}))
    contents.document = contents.document.edited(added=items)
    return ids


def restore_entry(contents: Contents, name: str, today: date) -> None:
    """Brings back the entry last retired under this id, with the counts that a merge passed on."""
    if name in contents.entries:
        raise InvalidInput(f"{contents.storage.name} already has an entry {name!r}")
    places = [index for index, each in enumerate(contents.retired) if each.id == name]
    if not places:
        raise InvalidInput(f"{contents.archive.name} has no entry {name!r}")
    record, entry = contents.retired[places[-1]], contents.retired_entries[places[-1]]
    if record.merged_into and (heir := contents.written.get(contents.heir_id(record.merged_into))):
        less = heir.plus(Tally(None, -entry.used, -entry.helped, -entry.harmed), -entry.harmed_in_journal)
        contents.update({heir.id: less.fields()})
    item = Document(record.text, contents.archive.name).edited({0: {"renewed": str(today)}})
    contents.document = contents.document.edited(added=[item.text])
    contents.archive = contents.archive.edited(removed=places[-1:])
    contents.reread()


def waiting(contents: Contents) -> list[RuleChange]:
    return [proposal for proposal in records(contents.pending, RuleChange) if not proposal.rejected]


def hold(contents: Contents, proposals: Sequence[RuleChange]) -> None:
    waiting_ids = {proposal.id for proposal in waiting(contents)}
    new = [_item(each.model_dump()) for each in proposals if each.id not in waiting_ids]
    contents.pending = contents.pending.edited(added=new)


def take(contents: Contents, ids: Sequence[str] | None, reject: bool = False) -> list[RuleChange]:
    """Removes these from the waiting ones, or all of them.

    A rejected proposal of a judge is only marked, or the judge would find the same pair on every run.
    """
    proposals = {i: each for i, each in enumerate(records(contents.pending, RuleChange)) if not each.rejected}
    if unknown := sorted(set(ids or ()) - {proposal.id for proposal in proposals.values()}):
        raise InvalidInput(f"{contents.pending.name} has no proposal {unknown[0]!r}")
    taken = {index: each for index, each in proposals.items() if ids is None or each.id in ids}
    marked = {index: {"rejected": True} for index, each in taken.items() if reject and each.judge}
    contents.pending = contents.pending.edited(marked, removed=taken.keys() - marked.keys())
    return list(taken.values())


def rejected_ids(contents: Contents) -> set[str]:
    return {proposal.id for proposal in records(contents.pending, RuleChange) if proposal.rejected}


def is_current(proposal: RuleChange, contents: Contents) -> bool:
    """Whether the entries that it rests on still read as they did."""
    now = [entry.rule for name in proposal.entries if (entry := contents.entries.get(name))]
    newer = contents.entries.get(proposal.newer)
    return now == proposal.was and (newer.rule if newer else "") == proposal.newer_was


def accept(contents: Contents, proposals: Sequence[RuleChange], today: date) -> None:
    present = {(each.parts, meaning_of(each)) for each in contents.entries.values() if not each.paths}
    changes = []
    for proposal in proposals:
        if not is_current(proposal, contents):
            names = ", ".join(filter(None, [*proposal.entries, proposal.newer]))
            raise InvalidInput(f"{proposal.id} is out of date: {names} changed or left since; reject it")
        repeated = (
            proposal.action == "add" and (scope_parts(proposal.scope), meaning(proposal.rule)) in present
        )
        if proposal.action not in ("helped", "harmed") and not repeated:
            changes.append(proposal)
    if changes:
        apply_changes(changes, contents, today)
    for proposal in proposals:  # before the files are saved: after a kill, approving again counts once
        if proposal.action == "helped" or proposal.action == "harmed":
            contents.storage.require_the_turns_journal()
            filed_under = HistoryKey(today, "named", len(proposal.entries))
            journal = contents.storage.journal
            journal.record_feedback(proposal.occasion, proposal.action, proposal.entries, filed_under)
