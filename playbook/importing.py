"""Brings the rules of files into a playbook, and with `sync` follows the files' edits."""

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.textfile import name_of
from turnbudget.playbook.curation.changes import RuleChange, append, archive
from turnbudget.playbook.entry import Entry, grouped, scope_parts
from turnbudget.playbook.repository import Repository, Source, is_rule_file
from turnbudget.playbook.storage import Contents
from turnbudget.playbook.wording import is_rewording, meaning, successors

# Earlier releases marked a rule as a paragraph, which no longer makes a difference.
_SOURCE = re.compile(
    r"(.*?)(?: \[(.*)\])?(?: \(paragraph\))?( \(scoped\))?#([0-9a-f]{8})( \(removed\))?", re.DOTALL
)
_EXAMPLE = re.compile(r"\n+(?= {0,3}(?:```|~~~|\|)| {4}|\t)")
HEADS_KEY = "imported_by"


class Origin(NamedTuple):
    """Written as `./docs/AGENTS.md [repo:shop] (scoped)#1f0e3dad`."""

    file: str
    scope: str = ""  # that the import gave to all of the file's rules
    scoped: bool = False  # by its file. Otherwise any paths are the user's own, and stay.
    fingerprint: str = ""  # of the rule as the file had it, without the file's own scope
    removed: bool = False  # from the file, so the entry no longer stands for that rule

    def __str__(self) -> str:
        scope = f" [{self.scope}]" if self.scope else ""
        kind = " (scoped)" if self.scoped else ""
        return f"{self.file}{scope}{kind}#{self.fingerprint}{' (removed)' if self.removed else ''}"


def file_label(path: Path, playbook: Path) -> str:
    """The path from the playbook's folder, which is the same in every checkout."""
    try:
        label = Path(os.path.relpath(path, playbook.parent)).as_posix()
    except ValueError:  # on another drive
        return path.as_posix()
    return label if label.startswith("../") else f"./{label}"


def _normalised_fingerprint(entry: Entry) -> str:
    """The same whether an accent is stored with its letter or apart, as macOS may do."""
    rule, scope, section = (unicodedata.normalize("NFC", t) for t in (entry.rule, entry.scope, entry.section))
    return Entry("", rule, scope, section).fingerprint


def origin_of(entry: Entry) -> Origin:
    """An entry that was not imported has no file, and the fingerprint of its present wording."""
    if found := _SOURCE.fullmatch(str(entry.other.get("source", ""))):
        return Origin(found[1], found[2] or "", bool(found[3]), found[4], bool(found[5]))
    return Origin("", fingerprint=_normalised_fingerprint(entry))


class FilesRead(NamedTuple):
    """What a file or a folder holds now. Files go by their labels."""

    sources: dict[str, Source]
    lost: list[str]  # the files whose rules came in this way before, and that it no longer leads to
    skipped: dict[Path, str]


def read_source(source: Path, playbook: Path, entries: Sequence[Entry], paragraphs: bool) -> FilesRead:
    """Reads a file, or the rule files of a folder. Raises `InvalidInput` if they have no rule."""
    repository, known = Repository(source), {entry.rule for entry in entries}

    def keeps_filler(rule: str) -> bool:
        return paragraphs or rule in known

    def is_ours(head: Path) -> bool:
        was_deleted = head.is_relative_to(source.resolve()) and is_rule_file(head) and not head.exists()
        return was_deleted or head in places

    heads = repository.find(source) if source.is_dir() else [source]
    found = repository.read(heads, keeps_filler)
    if not any(each.rules.entries for each in found.values()):
        raise InvalidInput(f"{name_of(source)}: found no rules; {_why_none(source, found, repository)}")
    places = {head for each in found.values() for head in each.heads}
    earlier = _earlier_heads(entries, playbook)
    ours = dict.fromkeys([*found, *(file for file in earlier if any(map(is_ours, earlier[file])))])
    # Another file may import one of ours too, and then has a say in where that one applies.
    if others := {head for file in ours for head in earlier[file] - places if head.is_file()}:
        found = repository.read([*heads, *sorted(others)], keeps_filler)
    return FilesRead(
        {file_label(file, playbook): found[file] for file in ours if file in found},
        [file_label(file, playbook) for file in ours if file not in found],
        repository.skipped,
    )


def _why_none(source: Path, found: dict[Path, Source], repository: Repository) -> str:
    reasons = [f"{path} is skipped, because {why}" for path, why in repository.skipped.items()]
    reasons += [f"did not follow {text}" for each in found.values() for _, text in each.not_followed]
    reasons += [f"left out {text!r:.80}" for each in found.values() for _, text in each.rules.left_out]
    expected = (
        "files such as AGENTS.md or .cursor/rules/*.mdc" if source.is_dir() else "Markdown or ACE lines"
    )
    return "; ".join(reasons[:5]) or f"expected {expected}"


def _earlier_heads(entries: Sequence[Entry], playbook: Path) -> dict[Path, set[Path]]:
    """For each file that was imported, the files that were named or found and that led to it."""
    heads: dict[Path, set[Path]] = collections.defaultdict(set)
    path_of = functools.cache(lambda label: Path(os.path.normpath(playbook.parent / label)))
    for entry in entries:
        if (origin := origin_of(entry)).file.startswith(("./", "../")) and not origin.removed:
            listed = entry.other.get(HEADS_KEY)
            labels = listed if listed and isinstance(listed, list) else [origin.file]
            heads[path_of(origin.file)].update(path_of(str(label)) for label in labels)
    return heads


@dataclass
class ImportPlan:
    """What an import would do. Each new rule already has its `source`."""

    added: list[Entry] = field(default_factory=list)
    updated: list[tuple[Entry, Entry]] = field(default_factory=list)  # an entry, and its new version
    retired: list[tuple[Entry, str]] = field(default_factory=list)  # an entry, and the grounds
    # Each rule that a file still has, with the archived entry and the grounds on which that was retired.
    lacking: list[tuple[Entry, Entry, str]] = field(default_factory=list)
    unclaimed: list[tuple[Entry, str]] = field(default_factory=list)  # see `_adopt_bare_sources`
    # How many rules of one file are not added, because an entry from another file says the same.
    copies: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)
    already_there: int = 0

    @property
    def has_drifted(self) -> bool:
        return bool(self.added or self.updated or self.retired or self.lacking or self.unclaimed)


def plan_import(contents: Contents, reading: FilesRead, scope: str, sync: bool) -> ImportPlan:
    """Without `sync`, only adds rules that were never imported. Raises `InvalidInput` on a wrong scope."""
    plan, playbook = ImportPlan(), contents.storage.playbook
    origins = _origins(contents, [*reading.sources, *reading.lost], scope, sync)
    rules = {
        file: list(_with_sources(each, origins[file], playbook)) for file, each in reading.sources.items()
    }
    named = {origin_of(entry).file for entry in contents.entries.values()}
    for file in (file for file in rules if Path(file).name in named):
        unclaimed = _adopt_bare_sources(contents, rules[file], origins[file], Path(file).name)
        plan.unclaimed += [(entry, file) for entry in unclaimed if sync]
    # A later file may have claimed what an earlier one left in doubt.
    plan.unclaimed = [(e, file) for e, file in plan.unclaimed if contents.entries[e.id].other == e.other]
    gone = _compare(plan, contents, rules, origins) if sync else []
    _find_missing(plan, contents, rules, {entry.id for entry in gone})
    plan.already_there = (
        sum(map(len, rules.values())) - len(plan.added) - len(plan.lacking) - len(plan.updated)
    )
    _follow(plan, gone)
    return plan


def apply_import(plan: ImportPlan, contents: Contents, today: date) -> None:
    """Raises `InvalidInput` if a pinned entry would have to go."""
    if pinned := [entry for entry, _ in plan.retired if entry.pinned]:
        raise InvalidInput(
            f"{pinned[0].id} is pinned, but {origin_of(pinned[0]).file} no longer says it, so nothing was "
            "changed; unpin it, or delete its `source` to keep it"
        )
    contents.update(
        {old.id: changed_keys(old, new) for old, new in plan.updated}
        | {old.id: {"source": str(origin_of(old)._replace(removed=True))} for old, _ in plan.retired}
    )
    retirements = [RuleChange(action="retire", entries=[old.id], grounds=why) for old, why in plan.retired]
    archive(contents, retirements, today)
    append(contents, [replace(entry, added=today) for entry in plan.added])


def changed_keys(old: Entry, new: Entry) -> dict[str, object]:
    """The keys that a file sets and that differ in the new version of an entry, with their new values."""
    keys = ["rule", "section", "source", HEADS_KEY]
    if origin_of(old).scoped or origin_of(new).scoped:
        keys += ["paths"] if old.parts == new.parts else ["paths", "scope"]
    before, after = old.fields(), new.fields()
    return {key: after[key] for key in keys if (before.get(key) or None) != (after[key] or None)}


def _origins(contents: Contents, files: Sequence[str], scope: str, sync: bool) -> dict[str, Origin]:
    """For each file, the part of `Origin` that all its rules share: its label and the import's scope.

    One file may be imported under several scopes, and each of those is followed apart. Among files that
    were imported under `scope`, one that was given another keeps its own.
    """
    earlier: dict[str, dict[frozenset[str], Origin]] = {file: {} for file in files}
    for origin in map(origin_of, contents.entries.values()):
        if sync and origin.file in earlier and not origin.removed:
            earlier[origin.file].setdefault(scope_parts(origin.scope), Origin(origin.file, origin.scope))
    origins = {
        file: known.get(scope_parts(scope)) or next(iter(known.values()), Origin(file, scope))
        for file, known in earlier.items()
    }
    imported = [origins[file] for file in files if earlier[file]]
    if imported and all(scope_parts(origin.scope) != scope_parts(scope) for origin in imported):
        file, scope = imported[0].file, imported[0].scope
        raise InvalidInput(
            f"{file} was imported {f'with --scope {scope!r}' if scope else 'without a --scope'}; "
            "sync it so, or import it without --sync to add its rules under another scope too"
        )
    return origins


def _with_sources(source: Source, of_file: Origin, playbook: Path) -> Iterator[Entry]:
    heads = sorted(file_label(head, playbook) for head in source.heads)
    for entry in source.rules.entries:
        scope = " / ".join(filter(None, (of_file.scope, entry.scope)))
        paths = entry.paths or source.reach.paths
        fingerprint = _normalised_fingerprint(replace(entry, scope=scope))
        origin = of_file._replace(scoped=bool(paths or source.reach.scope), fingerprint=fingerprint)
        yield replace(
            entry,
            scope=" / ".join(filter(None, (scope, source.reach.scope))),
            paths=paths,
            other={"source": str(origin), HEADS_KEY: [] if heads == [of_file.file] else heads},
        )


def _compare(
    plan: ImportPlan, contents: Contents, rules: dict[str, list[Entry]], origins: dict[str, Origin]
) -> list[Entry]:
    """Updates the entries whose rule now applies elsewhere, and returns those that their file has lost."""
    in_files = grouped((rule for each in rules.values() for rule in each), _place)
    gone = []
    for entry in contents.entries.values():
        origin = origin_of(entry)
        of_file = origins.get(origin.file)
        if not of_file or origin.removed or scope_parts(origin.scope) != scope_parts(of_file.scope):
            continue
        # An entry that someone has made say something else no longer stands for the file's rule.
        versions = [rule for rule in in_files[_place(entry)] if meaning(rule.rule) == meaning(entry.rule)]
        if not versions:
            gone.append(entry)
            continue
        closest = min(versions, key=lambda rule: rule.reach != entry.reach)
        new = replace(closest, rule=entry.rule, section=entry.section)
        if changed_keys(entry, new).keys() - {"source"}:
            plan.updated.append((entry, new))
    return gone


def _place(entry: Entry) -> tuple[str, str]:
    origin = origin_of(entry)
    return origin.file, origin.fingerprint


def _find_missing(
    plan: ImportPlan, contents: Contents, rules: dict[str, list[Entry]], gone: set[str]
) -> None:
    """Sorts the rules that no entry stands for into new ones and those that were retired.

    A retired one is not added again, since it may have been retired for the harm that it did.
    """
    active = {name: entry for name, entry in contents.entries.items() if name not in gone}
    active |= {old.id: new for old, new in plan.updated}
    sent = grouped(active.values(), lambda entry: origin_of(entry).fingerprint)
    removed = gone | {entry.id for entry in contents.retired_entries if origin_of(entry).removed}
    archived, grounds = collections.defaultdict(list), {}
    for record, entry in zip(contents.retired, contents.retired_entries, strict=True):
        # A merged rule is sent for as long as the entry that absorbed it is.
        if (heir := contents.heir_id(record.id)) in removed:
            continue
        if heir in active:
            sent[origin_of(entry).fingerprint].append(active[heir])
        else:
            archived[origin_of(entry).fingerprint].append(entry)
            grounds[entry.id] = record.grounds
    for file, its_rules in rules.items():
        seen: collections.Counter[str] = collections.Counter()
        for rule in its_rules:  # a file's own repeats all come in: curation merges them, with their counts
            seen[fingerprint := origin_of(rule).fingerprint] += 1
            present = [entry for entry in sent[fingerprint] if _covers(entry, rule)]
            retired = [entry for entry in archived[fingerprint] if _covers(entry, rule)]
            if (surplus := seen[fingerprint] - len(present)) > len(retired):
                plan.added.append(rule)
                sent[fingerprint].append(rule)
            elif not present:
                plan.lacking.append((rule, retired[-surplus], grounds[retired[-surplus].id]))
            elif file not in (holders := [origin_of(entry).file for entry in present]):
                plan.copies[file, holders[0]] += 1


def _covers(entry: Entry, rule: Entry) -> bool:
    """Whether an entry with the rule's words stands for it: one that applies elsewhere does not."""
    origin = origin_of(entry)
    if origin.file == origin_of(rule).file or not (origin.scoped or entry.paths):
        return True
    return entry.reach == rule.reach


def _follow(plan: ImportPlan, gone: Sequence[Entry]) -> None:
    """Updates or retires each entry that its file no longer has. A new version is taken out of `added`."""
    gone = _follow_unchanged(plan, gone)
    added = grouped(plan.added, lambda rule: origin_of(rule).file)
    for file, olds in grouped(gone, lambda entry: origin_of(entry).file).items():
        new_versions = successors(olds, added[file])
        for index, old in enumerate(olds):
            new = added[file][new_versions[index]] if index in new_versions else None
            if new is None:
                plan.retired.append((old, f"no longer in {file}"))
            elif origin_of(new).fingerprint == origin_of(old).fingerprint:
                plan.retired.append((old, f"edited in the playbook, while {file} still says: {new.rule}"))
            elif _may_follow(old, new) and is_rewording(old, new):
                plan.updated.append((old, new))
            else:
                plan.retired.append((old, f"replaced in {file} by: {new.rule}"))
    followed = {id(new) for _, new in plan.updated}
    plan.added = [rule for rule in plan.added if id(rule) not in followed]


def _follow_unchanged(plan: ImportPlan, gone: Sequence[Entry]) -> list[Entry]:
    """Follows rules that only moved, even to another file, or gained code or a table. Returns the rest."""
    by_text = collections.defaultdict(list)
    for rule in plan.added:
        for end in (len(rule.rule), *(found.start() for found in _EXAMPLE.finditer(rule.rule))):
            by_text[rule.rule[:end]].append(rule)
    followed, rest = set(), []
    for old in gone:
        candidates = [
            new
            for new in by_text[old.rule]
            if id(new) not in followed
            and _may_follow(old, new)
            and is_rewording(old, replace(new, rule=old.rule))
        ]
        if candidates:
            new = min(
                candidates, key=lambda new: (_place(new)[0] != _place(old)[0], new.section != old.section)
            )
            plan.updated.append((old, new))
            followed.add(id(new))
        else:
            rest.append(old)
    plan.added = [rule for rule in plan.added if id(rule) not in followed]
    return rest


def _may_follow(old: Entry, new: Entry) -> bool:
    """A rule under another scope is another rule, unless it is its file's own scope that changed."""
    return old.parts == new.parts or origin_of(old).scoped or origin_of(new).scoped


def _adopt_bare_sources(
    contents: Contents, rules: Sequence[Entry], of_file: Origin, name: str
) -> list[Entry]:
    """The migration of a `source` that has a file's name without its folder. Returns those left in doubt.

    Such an entry gets this file's path if the file has a version of its rule. So does one that stands between
    two of those, since an import appends a file's rules together.
    """
    scopes = {scope_parts(of_file.scope), *(rule.parts for rule in rules)}
    bare = [e for e in contents.entries.values() if origin_of(e).file == name and e.parts in scopes]
    if not bare:
        return []
    in_file = {origin_of(rule).fingerprint for rule in rules}
    imported = {origin_of(entry).fingerprint for entry in contents.entries.values()}
    changed = [entry for entry in bare if origin_of(entry).fingerprint not in in_file]
    new = [rule for rule in rules if origin_of(rule).fingerprint not in imported]
    unknown = {entry.id for entry in changed} - {changed[index].id for index in successors(changed, new)}
    known = [index for index, entry in enumerate(bare) if entry.id not in unknown]
    adopted = {
        entry.id: {"source": str(of_file._replace(fingerprint=origin_of(entry).fingerprint))}
        for entry in (bare[known[0] : known[-1] + 1] if known else ())
    }
    contents.update(adopted)
    contents.reread()
    return [entry for entry in bare if entry.id not in adopted]
