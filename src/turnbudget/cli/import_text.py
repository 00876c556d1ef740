"""What `turnbudget playbook import` prints."""

from collections.abc import Iterator, Sequence

from turnbudget.cli.playbook_text import show_item
from turnbudget.harness.counting.loading import counter_loader
from turnbudget.harness.display import counted, say
from turnbudget.playbook.curation.plan import duplicate_groups, find_clashes
from turnbudget.playbook.entry import Entry, grouped
from turnbudget.playbook.importing import FilesRead, ImportPlan, changed_keys, origin_of
from turnbudget.playbook.selection import rules_text
from turnbudget.playbook.wording import as_meant


def show_left_out(reading: FilesRead) -> None:
    for path, obstacle in reading.skipped.items():
        show_item(f"skipped {path}, because {obstacle}")
    for file, source in reading.sources.items():
        for line, text in source.rules.left_out:
            show_item(f"left out {file}, line {line}", text)
        for line, text in source.not_followed:
            show_item(f"not followed {file}, line {line}", text)


def show_plan(plan: ImportPlan, in_full: bool, applied: bool) -> None:
    added = counted(len(plan.added), "rule")
    for rule, old, grounds in plan.lacking:
        show_item(
            f"review {old.id}: {origin_of(rule).file} has it, but it was retired: {grounds}", as_meant(old)
        )
    if plan.lacking:
        ids = " ".join(dict.fromkeys(old.id for _, old, _ in plan.lacking))
        say(f"Delete those rules from their files, or bring them back with: restore {ids}")
    if not in_full:
        say(f"Imported {added}; {plan.already_there:,} already there.")
        return
    for old, new in plan.updated:
        was = f"was: {as_meant(old)}" if new.rule != old.rule else ""
        show_item(f"update {old.id}", was, f"now: {as_meant(new)}", *_other_changes(old, new))
    for old, grounds in plan.retired:
        show_item(f"retire {old.id}: {grounds}", as_meant(old))
    for new in plan.added:
        show_item(f"add from {origin_of(new).file}", as_meant(new))
    for old, file in plan.unclaimed:
        show_item(
            f"review {old.id}: not in {file}, but it may be from another file of that name; "
            "import that file again, or retire it with `curate --apply --retire`",
            as_meant(old),
        )
    verbs = ("added", "updated", "retired") if applied else ("to add", "to update", "to retire")
    numbers = (added, f"{len(plan.updated):,}", f"{len(plan.retired):,}")
    changes = ", ".join(f"{number} {verb}" for number, verb in zip(numbers, verbs, strict=True))
    say(f"{changes}; {plan.already_there:,} already there.")


def _other_changes(old: Entry, new: Entry) -> Iterator[str]:
    if origin_of(new).file != origin_of(old).file:
        yield f"file: {origin_of(new).file}"
    for key, value in changed_keys(old, new).items():
        if key not in ("rule", "source"):
            yield f"{key}: {(', '.join(value) if isinstance(value, list) else value) or 'none'}"


def show_outcome(reading: FilesRead, plan: ImportPlan, entries: Sequence[Entry]) -> None:
    """What the files' rules cost, and which of them repeat or contradict a rule of the playbook."""
    count = counter_loader("estimate")().text
    imported = [entry for entry in entries if origin_of(entry).file in reading.sources]
    say("\nWhat they cost, in estimated tokens a turn:")
    for _, group in sorted(
        grouped(imported, lambda entry: entry.reach).items(), key=lambda pair: any(pair[0])
    ):
        conditions = [f"in the scope {group[0].scope}"] if group[0].parts else []
        conditions += [f"once a file matches {', '.join(group[0].paths)}"] if group[0].paths else []
        files = grouped(group, lambda entry: origin_of(entry).file)
        show_item(
            f"{count(rules_text(group)):,} {', '.join(conditions) or 'on every turn'}",
            *(f"{file}: {counted(len(rules), 'rule')}" for file, rules in files.items()),
        )
    if any(source.reach.scope for source in reading.sources.values()):
        say("A file that its own tool sends only on request is sent when a turn's scope has its rules:NAME.")
    for (file, holder), number in plan.copies.items():
        show_item(f"repeat: {file} has {counted(number, 'rule')} of {holder or 'the playbook'}, kept once")
    by_id, own = {entry.id: entry for entry in entries}, {entry.id for entry in imported}
    clashes = [each for each in dict.fromkeys(_clashes(entries)) if own.intersection(each[1])]
    for title, ids in clashes:
        show_item(
            title,
            *(f"{name} ({origin_of(by_id[name]).file or 'typed'}): {as_meant(by_id[name])}" for name in ids),
        )
    if not (clashes or plan.copies):
        say("By their wording, no rules repeat or contradict each other.")


def _clashes(entries: Sequence[Entry]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each reach is compared together with the wider ones, whose rules are sent in the same turns."""
    # One pass over all the rules spares comparing the root's anew for each folder.
    suspects = {name for _, ids in _findings(entries) for name in ids}
    groups = grouped((entry for entry in entries if entry.id in suspects), lambda entry: entry.reach)
    for parts, paths in list(groups):
        wider = dict.fromkeys([(frozenset(), frozenset()), (parts, frozenset()), (parts, paths)])
        yield from _findings([entry for reach in wider for entry in groups[reach]])


def _findings(entries: Sequence[Entry]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """What curation finds by the wording alone, as if the rules all applied everywhere."""
    groups = list(duplicate_groups([Entry(each.id, each.rule, section=each.section) for each in entries]))
    yield from (("repeat: the same words", tuple(each.id for each in group)) for group in groups if group[1:])
    contradictions, similar = find_clashes([group[0] for group in groups])
    yield from ((f"contradiction: {each.grounds}", tuple(each.entries)) for each in contradictions)
    yield from ((f"similar: {each.grounds}", tuple(each.entries)) for each in similar)
