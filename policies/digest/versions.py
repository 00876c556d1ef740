"""Links what a call showed to whatever replaced it later, so that no old value is shown alone."""

import collections
import re
from collections.abc import Hashable, Iterator, Sequence

from turnbudget.policies.digest.lines import IN_A_LIST
from turnbudget.policies.digest.statements import DigestEntry, Kind, Links, Statement
from turnbudget.policies.digest.steps import FEW_LINES, edited_lines
from turnbudget.policies.shared.quoting import arguments_of
from turnbudget.policies.shared.values import names_in

NEAREST = 32  # later calls or changed lines, among which a retry, an edit or a line's successor is sought


def link_versions(entries: Sequence[DigestEntry], links: Links) -> None:
    calls = [entry for entry in entries if entry.call]
    for link in (_link_edits, _link_repeats, _link_settings, _link_actions, _link_retries, _link_plans):
        link(calls, links)
    _link_reports(entries, links)


def _link_repeats(calls: Sequence[DigestEntry], links: Links) -> None:
    """The same call made again, or the same record returned again by any call."""
    later: dict[Hashable, list[DigestEntry]] = collections.defaultdict(list)
    for entry in reversed(calls):
        for key in filter(None, (_signature(entry), _record(entry))):
            if versions := later[key]:
                links.needs[entry.head] += [versions[0].head, *(versions[0].verdict if entry.failed else ())]
                if not _replace(entry, versions[0], links):
                    _replace(entry, versions[-1], links)
                after = versions[-1]
                is_other_call = _signature(after) != _signature(entry) and after.subjects >= entry.subjects
                if is_other_call and _texts(after) != _texts(entry):
                    links.changes.add(after.head)
            versions.append(entry)


def _replace(old: DigestEntry, new: DigestEntry, links: Links) -> bool:
    """Marks the old result as outdated, if the new one is another version of the same document."""
    before, now = _texts(old), _texts(new)
    changed: dict[str, list[Statement]] = collections.defaultdict(list)  # by the part of the document
    for statement in new.body:
        if statement.line.text not in before:
            changed[statement.line.path].append(statement)
    gone = [statement for statement in old.body if statement.line.text not in now]
    # With less than a third of the old lines, it may be the next page, or "no change".
    is_version = 3 * len(before & now) >= len(before)
    or_first = FEW_LINES if is_version or new.is_short else 0
    for statement in gone:
        links.needs[statement] += _most_alike(statement, changed[statement.line.path], or_first)
    parts = {(statement.line.path, key) for statement in new.body for key in _keys(statement)}
    if is_version:
        links.outdated.update(s for s in old.body if all((s.line.path, key) in parts for key in _keys(s)))
    return is_version


def _texts(entry: DigestEntry) -> set[str]:
    return {statement.line.text for statement in entry.body}


def _keys(statement: Statement) -> list[str]:
    return [key for key, _ in statement.line.fields] or [""]


def _most_alike(
    old: Statement, candidates: Sequence[Statement], or_first: int = FEW_LINES
) -> list[Statement]:
    """The line that took the old one's place, or else the first few that are new."""
    words = set(old.terms)
    best = max(candidates[:NEAREST], key=lambda new: len(words.intersection(new.terms)), default=None)
    if best and 2 * len(words.intersection(best.terms)) >= len(words) > 0:
        return [best]
    return list(candidates[:or_first])


def _link_settings(calls: Sequence[DigestEntry], links: Links) -> None:
    """A field of a record, or a named setting in a text, that has another value later."""
    latest: dict[Hashable, tuple[str, Statement]] = {}
    for entry in reversed(calls):
        settings = list(_settings(entry))
        times = collections.Counter(name for name, _, each in settings if each not in links.outdated)
        for name, value, statement in settings:
            if name in latest and latest[name][0] != value:
                links.needs[statement].append(latest[name][1])
        for name, value, statement in settings:
            if times[name] == 1 and statement not in links.outdated:
                latest.setdefault(name, (value, statement))


def _settings(entry: DigestEntry) -> Iterator[tuple[Hashable, str, Statement]]:
    document = _record(entry) or _signature(entry)
    for statement in (*entry.arguments, *entry.body):
        line = statement.line
        if line.fields:
            name = line.record.partition("=")[2]  # a long id names the same record under any key
            owner = name if len(name) > 4 else line.record or (document, line.path)
            yield from [((owner, key), value, statement) for key, value in line.fields]
        elif statement.setting:
            name, value = statement.setting
            # A name such as RETRY_LIMIT is the same setting wherever it is seen, in a search's output too.
            owners = [*entry.subjects, ""] if name.isupper() else entry.subjects
            yield from (((owner, name), value, statement) for owner in owners)


def _link_actions(calls: Sequence[DigestEntry], links: Links) -> None:
    """A later call that may have changed the file or the record, and does not show it again."""
    # By what they name, the latest first.
    actions: dict[str, list[DigestEntry]] = collections.defaultdict(list)
    for entry in reversed(calls):
        names = [name for name in sorted(entry.subjects) if name in actions]
        nearest = [action for name in names for action in actions[name][-NEAREST // 4 :]]
        others = [action for action in nearest if action.routine[0] != entry.routine[0]]
        last, written = [actions[name][0].head for name in names], "\n".join([a.head.text for a in others])
        for statement in (*entry.arguments, *entry.body):
            if last and statement.kind is not Kind.CALL:
                links.needs[statement] += last
                # A short call, such as a one-line edit, may name this line or the setting in it.
                quoted = statement.setting[0] if statement.setting else statement.text
                if len(quoted) > 3 and quoted in written:
                    links.needs[statement] += [each.head for each in others if quoted in each.head.text]
            for name in names_in(statement.line.record.partition("=")[2]) if statement.line.record else ():
                links.needs[statement] += [action.head for action in actions.get(name, ())[:1]]
        for name in entry.named:
            actions[name].append(entry)


def _link_edits(calls: Sequence[DigestEntry], links: Links) -> None:
    """Two texts in one call are a passage before and after. The one before is the one that was seen."""
    edits = {entry: edited_lines(entry) for entry in calls if entry.arguments}
    # For each text that some edit holds, the earlier lines that have it.
    standing = {each.text: list[Statement]() for sides in edits.values() for side in sides for each in side}

    def seen(statement: Statement) -> list[Statement]:
        earlier = standing[statement.text]
        return [s for s in earlier if s not in links.outdated and s.entry.subjects & statement.entry.subjects]

    for entry in calls:
        if sides := edits.get(entry):
            # A side with no lines of its own is the old one, unless all of the other was seen.
            shares = [sum(bool(seen(s)) for s in side) / len(side) if side else 0.99 for side in sides]
            before, after = sides if shares[0] >= shares[1] else sides[::-1]
            links.changes.update(after)
            for statement in before:
                for old in (statement, *seen(statement)):
                    links.needs[old] += _most_alike(old, after) or [entry.head]
                    links.outdated.update([old] if shares[0] != shares[1] else ())
            for statement in after if shares[0] == shares[1] else ():  # either may be the old one
                links.needs[statement] += _most_alike(statement, before)[:1]
        for lines in (entry.arguments, entry.body):
            _link_diff(lines, links)
            for statement in lines if entry.subjects else ():
                if statement.text in standing:
                    standing[statement.text].append(statement)


def _link_diff(lines: Sequence[Statement], links: Links) -> None:
    """In a diff, a line that was taken out needs the one that was put in its place."""
    for change in re.finditer(r"(-+)(\+*)", "".join([line.text[:1] or " " for line in lines])):
        removed, added = lines[slice(*change.span(1))], lines[slice(*change.span(2))]
        for statement in removed if added else ():
            links.needs[statement] += _most_alike(statement, added)
            links.outdated.add(statement)


def _link_retries(calls: Sequence[DigestEntry], links: Links) -> None:
    """A failure needs the next try that worked: a call of the same tool with much the same arguments."""
    worked: dict[str, list[DigestEntry]] = collections.defaultdict(list)
    for entry in reversed(calls):
        tool = entry.call.name if entry.call else ""
        if not entry.failed:
            worked[tool].append(entry)
            continue
        words = set(entry.head.terms)
        for retry in reversed(worked[tool][-NEAREST:]):
            other = set(retry.head.terms)
            if len(words & other) >= 0.6 * len(words | other) or other <= words:
                links.needs[entry.head] += [retry.head, *retry.verdict]
                break


def _link_plans(calls: Sequence[DigestEntry], links: Links) -> None:
    """A tool's newest plan replaces an older one, unless each has a title and they share no item."""
    newest: dict[str, DigestEntry] = {}
    for entry in reversed(calls):
        if entry.plan and entry.call and newest.setdefault(entry.call.name, entry) is not entry:
            plan = newest[entry.call.name]
            is_titled = any(isinstance(v, str) and "\n" not in v for v in arguments_of(entry.call).values())
            if entry.plan & plan.plan or not is_titled:
                links.needs[entry.head] += [plan.head, *plan.arguments]
                links.outdated.update(entry.statements)


def _link_reports(entries: Sequence[DigestEntry], links: Links) -> None:
    """A number that the agent quoted from a result or from the user needs whatever has replaced it."""
    successors: dict[str, list[Statement]] = {}
    quoted = {word for e in entries if e.role == "assistant" for each in e.body for word in each.numbers}
    for entry in entries:
        for statement in entry.body:
            if entry.role == "assistant":
                if later := [new for word in statement.numbers for new in successors.get(word, ())]:
                    links.needs[statement] += dict.fromkeys(later)
            elif (successors or statement in links.needs) and not quoted.isdisjoint(statement.numbers):
                later = [n for n in links.needs.get(statement, ()) if n.entry.span.start > entry.span.start]
                later = [need for need in later if need is not need.entry.head]
                still = {word for new in later for word in new.numbers}
                successors.update({word: [] if word in still else later for word in statement.numbers})


def _signature(entry: DigestEntry) -> Hashable:
    return entry.call and (entry.call.name, entry.call.arguments)


def _record(entry: DigestEntry) -> str:
    """The id of the one object that a result is."""
    first = entry.body[0].line if entry.body else None
    return first.record if first and not first.under and first.path != IN_A_LIST else ""
