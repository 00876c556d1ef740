"""A playbook's files: what they hold at one moment, and changing them together or not at all.

A change stages every new file, the playbook first, and notes in the journal which counts that holds.
Renaming the staged playbook is the commit. So after a kill, the next process to take the lock need
only look for that file: if it is there the change is undone, and if not the change is finished.
"""

import os
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ValidationError

from turnbudget.harness.conversation.items import fingerprint_of
from turnbudget.harness.counting.counter import estimate_tokens
from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.runtime import cached_property
from turnbudget.harness.textfile import read_text, style_of
from turnbudget.harness.validation import describe
from turnbudget.playbook.document import Document, Fields, named_keys
from turnbudget.playbook.entry import Entry, TypedText, grouped, is_blank, read_entries
from turnbudget.playbook.selection import cost
from turnbudget.playbook.trial import Effect, TrialOutcomes
from turnbudget.playbook.usage import DayTally, Folded, JournalTotals

if TYPE_CHECKING:
    from turnbudget.playbook.journal import Journal

WAIT_SECONDS = 120


class Storage:
    """Where a playbook's files and journal are.

    A `store` keeps the journal under the name `known_as`, or else knows the playbook by its `entries`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        store: str | None = None,
        known_as: str | None = None,
        entries: Sequence[Entry] | None = None,
    ) -> None:
        self.name, self.store, self.known_as, self._entries = str(path), store, known_as, entries
        # Through links, so that a rewrite keeps them and all names of a file share one journal.
        self.playbook = real = _real(Path(path).expanduser())
        if real.is_dir():
            raise InvalidInput(f"{path}: is a folder, not a playbook file")
        self.archive = _real(real.with_name(f"{real.stem}.archive{real.suffix}"))
        self.pending = _real(real.with_name(f"{real.stem}.pending{real.suffix}"))
        self.old_rejections = real.with_name(f"{real.stem}.rejected{real.suffix}")
        self.state = real.with_name(f".{real.name}.state")
        self._store_file = self.state / "store"

    @cached_property
    def journal(self) -> "Journal":
        # SQLAlchemy is slow to import.
        from turnbudget.harness.stores.sql.engine import file_address, read_address
        from turnbudget.playbook.identity import FileDescription
        from turnbudget.playbook.journal import Journal

        if self.store is None:
            return Journal(file_address(self.state / "journal.db"), "")
        if self.known_as:
            return Journal(read_address(self.store), self.known_as)
        if self._entries is None:
            self._entries = read_entries(Document(self.read(self.playbook), self.name))
        rules = frozenset(entry.fingerprint for entry in self._entries)
        return Journal(read_address(self.store), FileDescription(Path(self.name).name, self.playbook, rules))

    def remember_store(self) -> None:
        """Notes which store the turns use, since to a command without it every rule would look unused."""
        with suppress(InvalidInput, OSError):  # a worker's checkout may be read-only
            if self.store is None:
                self._store_file.unlink(missing_ok=True)
            else:
                self.prepare()
                self._store_file.write_text(str(self.journal.address), "utf-8", "replace")

    def missed_store(self) -> str:
        """The store that the turns last journalled in, if none was named here."""
        return self.read(self._store_file) if self.store is None else ""

    def require_the_turns_journal(self) -> None:
        if address := self.missed_store():
            raise InvalidInput(
                f"{self.name}: turns last journalled in {address}, so nothing was changed; name that store"
            )

    def read(self, path: Path) -> str:
        return read_text(path) if path.exists() else ""

    def require_playbook(self) -> None:
        if not self.playbook.exists():
            raise InvalidInput(f"{self.name}: no such playbook; an empty file will do to start one")

    def prepare(self) -> None:
        """Makes the folder of the lock and the default journal, which keeps itself out of git."""
        if not (ignore := self.state / ".gitignore").exists() or not ignore.stat().st_size:
            try:
                self.state.mkdir(parents=True, exist_ok=True)
                ignore.write_text("*\n")
            except OSError as error:
                raise InvalidInput(f"cannot write {self.state}: {error.strerror}") from error

    @contextmanager
    def locked(self, writing: bool) -> Iterator[None]:
        """A reader creates nothing, and so works in a read-only checkout."""
        from filelock import FileLock, Timeout  # slow to import, and no turn needs it

        if writing:
            self.prepare()
        with ExitStack() as stack:
            if writing or os.access(self.state, os.W_OK):
                try:
                    stack.enter_context(FileLock(self.state / "lock", WAIT_SECONDS))
                except Timeout:
                    raise InvalidInput(f"{self.name}: another process has held it for too long") from None
                self._settle()
            yield

    def commit(self, texts: Mapping[Path, tuple[str, str]], folded: Mapping[str, Folded]) -> None:
        """Under the lock, replaces each file's old text by the new, which has the counts in `folded`."""
        try:
            for path in sorted(texts, key=lambda path: path != self.playbook):
                self._stage(path, texts[path][1])
            if folded:
                self.journal.note_fold(self._change_id(), folded)
            for path, (old, _) in texts.items():  # an editor takes no lock
                if self.read(path).rstrip("\n") != old.rstrip("\n"):
                    raise InvalidInput(f"{path} was edited meanwhile, so nothing was changed; try again")
        except BaseException:
            self._undo()
            raise
        try:
            if self.playbook in texts:
                _rename(_staged(self.playbook), self.playbook)
        finally:
            self._settle()

    def _settle(self) -> None:
        """Undoes a staged change that was not committed, and finishes one that was."""
        if _staged(self.playbook).exists():
            self._undo()
            return
        for path in (self.archive, self.pending):
            if _staged(path).exists():
                _rename(_staged(path), path)

    def _undo(self) -> None:
        if _staged(self.playbook).exists():
            self.journal.cancel_fold(self._change_id())
        for path in (self.archive, self.pending, self.playbook):
            _staged(path, "tmp").unlink(missing_ok=True)
            _staged(path).unlink(missing_ok=True)

    def _change_id(self) -> str:
        """Tells the staged change from one that another machine makes to its own copy."""
        staged = _staged(self.playbook)
        return fingerprint_of(f"{staged.stat().st_mtime_ns} {staged.read_bytes()!r}")

    def _stage(self, path: Path, text: str) -> None:
        """With the encoding, line ends, mode and owner that the file has now."""
        if path.exists() and not (os.access(path, os.W_OK) and path.stat().st_mode & 0o222):
            raise InvalidInput(f"{path} is read-only, so nothing was changed")
        encoding, newline = style_of(path)
        partial, model = _staged(path, "tmp"), path if path.exists() else self.playbook
        partial.unlink(missing_ok=True)
        with partial.open("x", encoding=encoding, newline=newline) as file:
            if model.exists():
                with suppress(PermissionError, AttributeError):  # not ours to give, or Windows
                    os.chown(partial, model.stat().st_uid, model.stat().st_gid)
                shutil.copymode(model, partial)
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        _rename(partial, _staged(path))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _staged(path: Path, suffix: str = "new") -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _rename(source: Path, target: Path) -> None:
    source.replace(target)
    if os.name == "posix":  # so that the renames reach the disk in order
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


Listed = TypeVar("Listed", bound=BaseModel)


class Retired(BaseModel):
    id: TypedText
    retired: TypedText
    grounds: TypedText
    merged_into: TypedText = ""
    text: str  # the entry's lines, with their comments


class Contents:
    """Assign edited documents to `document`, `archive` and `pending`; `editing` saves them."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self._as_read: dict[Path, str] = {}
        self.document = self._read(storage.playbook, storage.name, "entries")
        self.archive = self._read(storage.archive, str(storage.archive), "retired")
        self.pending = self._read(storage.pending, str(storage.pending), "proposals")
        self._take_old_rejections()
        self.folded: Mapping[str, Folded] = {}  # what has gone from the journal into `document`
        self.reread()

    def reread(self) -> None:
        """Takes the entries from the documents as they are now."""
        for remembered in ("history", "effects", "retired", "retired_entries", "_heirs"):
            vars(self).pop(remembered, None)
        self.written = {entry.id: entry for entry in read_entries(self.document)}
        self.entries = dict(self.written)
        # For each id with counts that the file lacks, the entry that gets them and the journal's totals.
        self.journalled: dict[str, tuple[str, JournalTotals]] = {}
        for name, counted in self.storage.journal.totals().items():
            # Counts for an entry that is gone wait in the journal for it to come back.
            if (heir := self.heir_id(name)) in self.entries and (
                tally := counted.lacking(self.written[heir])
            ):
                self.entries[heir] = self.entries[heir].plus(tally, harmed_in_journal=tally.harmed)
                self.journalled[name] = (heir, counted)

    def _read(self, path: Path, name: str, key: str) -> Document:
        document = Document(self.storage.read(path), name, key)
        self._as_read[path] = document.text
        return document

    def _take_old_rejections(self) -> None:
        """The migration from version 1 of the proposals, which kept rejected ones in a file of their own."""
        path, present = self.storage.old_rejections, [item.value.get("id") for item in self.pending.items]
        old = Document(self.storage.read(path), str(path), "proposals")
        new = [index for index, item in enumerate(old.items) if item.value.get("id") not in present]
        marked = old.edited({index: {"rejected": True} for index in new})
        self.pending = self.pending.edited(added=marked.excerpts(new))

    @cached_property
    def history(self) -> dict[str, list[DayTally]]:
        """By entry id, with that of the entries which were merged into it. Any other id has an empty one."""
        return grouped(self.storage.journal.history(), lambda tally: self.heir_id(tally.entry))

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """By the id of each entry that has been in a trial."""
        comparisons = TrialOutcomes(self.storage.journal.outcomes()).comparisons()
        return {name: comparison.effect() for name, comparison in comparisons.items()}

    def described(self, entry: Entry) -> dict[str, Any]:
        """The entry's keys as JSON, with its estimated tokens and what a trial shows of it."""
        effect = self.effects.get(entry.id)
        measured = {"tokens": cost(entry, estimate_tokens), "effect": effect and effect._asdict()}
        return measured | entry.fields()  # a key of the user's own keeps its value

    @cached_property
    def retired(self) -> list[Retired]:
        return records(self.archive, Retired)

    @cached_property
    def retired_entries(self) -> list[Entry]:
        """In the order of `retired`."""
        name = self.archive.name
        found = [read_entries(Document(each.text, f"{name}, text of {each.id}")) for each in self.retired]
        for index, entries in enumerate(found):
            if len(entries) != 1:
                raise self.archive.error(index, "text", "text must hold exactly one entry")
        return [entries[0] for entries in found]

    @cached_property
    def _heirs(self) -> dict[str, str]:
        return {each.id: each.merged_into for each in self.retired}

    def heir_id(self, name: str) -> str:
        """The entry that holds this one's counts now."""
        seen = set()
        while name not in self.entries and name not in seen:
            seen.add(name)
            name = self._heirs.get(name) or name
        return name

    def known_ids(self) -> set[str]:
        return {*self.entries, *self._heirs}

    def named(self, ids: Iterable[str]) -> list[Entry]:
        try:
            return [self.entries[name] for name in ids]
        except KeyError as error:
            raise InvalidInput(f"{self.storage.name} has no entry {error.args[0]!r:.80}") from None

    def update(self, fields: Mapping[str, Fields]) -> None:
        """Sets keys of the entries with these ids. It writes only those that differ, and missing ids."""
        updates: dict[int, dict[str, Any]] = {}
        for index, (name, entry) in enumerate(self.written.items()):
            if name in fields:
                old, typed_id = entry.fields(), named_keys(self.document.items[index].value).get("id")
                updates[index] = {"id": name} if is_blank(typed_id) else {}
                updates[index] |= {key: new for key, new in fields[name].items() if new != old.get(key)}
        self.document = self.document.edited(updates)

    def save(self) -> None:
        # An earlier release would send a rule with paths everywhere, and take a rejection for a proposal.
        is_edited = self.document.text != self._as_read[self.storage.playbook]
        if is_edited and any(entry.paths for entry in read_entries(self.document)):
            self.document = self.document.at_newest_version()
        if any(item.value.get("rejected") for item in self.pending.items):
            self.pending = self.pending.at_newest_version()
        edited = (self.document, self.archive, self.pending)
        documents = zip(self._as_read.items(), edited, strict=True)
        changed = {path: (old, new.text) for (path, old), new in documents if new.text != old}
        if changed:
            # Counts that leave the YAML as it is stay in the journal: only its rename can commit them.
            self.storage.commit(changed, self.folded if self.storage.playbook in changed else {})
        self.storage.old_rejections.unlink(missing_ok=True)  # the pending file now holds them


def read_pending(storage: Storage) -> Document:
    """Proposals that cannot be read stop no turn: the rules are then sent as they are written."""
    try:
        return Document(storage.read(storage.pending), str(storage.pending), "proposals")
    except (OSError, InvalidInput) as error:
        warnings.warn(f"requests cannot say which rules are newer: {error}", stacklevel=1)
        return Document("", str(storage.pending), "proposals")


def read_contents(storage: Storage) -> Contents:
    """What the playbook holds now. Raises `InvalidInput` if it is missing or malformed."""
    storage.require_playbook()
    with storage.locked(writing=False):
        return Contents(storage)


@contextmanager
def editing(storage: Storage, create: bool = False) -> Iterator[Contents]:
    """Locks the playbook's files, and saves the contents if the block ends without an error."""
    if not create:
        storage.require_playbook()
    with storage.locked(writing=True):
        contents = Contents(storage)
        yield contents
        contents.save()


def records(document: Document, kind: type[Listed]) -> list[Listed]:
    """Each item of the document as a `kind`. Raises `InvalidInput` with the line of the first that is not."""
    found = []
    for index, item in enumerate(document.items):
        try:
            found.append(kind.model_validate(item.value))
        except ValidationError as error:
            raise document.error(index, "", describe(error)) from None
    return found
