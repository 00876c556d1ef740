"""Finds the name under which a store keeps a playbook file's counts, through copies and edits."""

import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from turnbudget.harness.stores.sql.database import Database
from turnbudget.harness.stores.sql.schema import (
    PLAYBOOKS,
    decode,
    encode,
    row_key,
)

PLACES_KEPT = 20  # hosts and paths of one playbook; each start of a container brings a new one


class FileDescription(NamedTuple):
    """What a store tells playbooks of one file name apart by.

    Copies must share their counts, on any machine and through edits, and different playbooks must not.
    A file is a known playbook if it has the same host and path, or if over half of the rules of the smaller
    are in both.
    """

    name: str
    path: Path
    rules: frozenset[str]  # the fingerprint of each

    @property
    def place(self) -> str:
        return row_key(socket.gethostname(), str(self.path))

    @property
    def repository(self) -> Path | None:
        return next((folder for folder in self.path.parents if (folder / ".git").exists()), None)


def find_name(database: Database, file: FileDescription) -> str:
    """The name that the file's counts are under, or would be. It writes nothing."""
    return _name(file, _match(file, known := database.read(_namesakes(file))), len(known))


def claim_name(database: Database, file: FileDescription) -> str:
    """`find_name`, and the store remembers the file's rules and place under that name."""
    in_repository = file.repository and file.path.relative_to(file.repository).as_posix()

    def work(connection: Connection) -> str | None:
        known = connection.execute(_namesakes(file).with_for_update()).all()
        match = _match(file, known)
        key = {"file": row_key(file.name), "number": match.number if match else len(known)}
        rules, places = (decode(match.rules), decode(match.places)) if match else ([], [])
        places = [place for place in places if place != file.place][1 - PLACES_KEPT :]
        seen = {"rules": encode(file.rules.union(rules)), "places": encode([*places, file.place])}
        if match:
            connection.execute(PLAYBOOKS.update().filter_by(**key), seen)
        else:
            new = database.insert(PLAYBOOKS).values(**key, **seen, in_repository=encode(in_repository))
            if not connection.execute(new.on_conflict_do_nothing().returning(PLAYBOOKS.c.number)).first():
                return None  # another worker has just taken that number
        return _name(file, match, len(known))

    while (name := database.write(work)) is None:
        pass
    return name


def _namesakes(file: FileDescription) -> Any:
    return select(PLAYBOOKS).filter_by(file=row_key(file.name)).order_by(PLAYBOOKS.c.number)


def _name(file: FileDescription, match: Any, known: int) -> str:
    """The first playbook of a file name goes by that name alone."""
    number = match.number if match else known
    return f"{file.name}/{number}" if number else file.name


def _match(file: FileDescription, known: Iterable[Any]) -> Any:
    """The row of the playbook that this file is a version of, or None."""
    matches = []
    for row in known:
        rules = set(decode(row.rules))
        shared, is_in_its_place = len(rules & file.rules), file.place in decode(row.places)
        if rules != file.rules and _is_another_file(file, decode(row.in_repository)):
            continue
        if is_in_its_place or rules == file.rules or 2 * shared > min(len(rules), len(file.rules)):
            matches.append(((is_in_its_place, rules == file.rules, shared), row))
    return max(matches, key=lambda match: match[0])[1] if matches else None


def _is_another_file(file: FileDescription, in_repository: str | None) -> bool:
    """Two files of one repository are two playbooks, however many rules they share."""
    if not (in_repository and file.repository):
        return False
    other = file.repository / in_repository
    return other != file.path and other.exists()
