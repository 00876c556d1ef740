"""Writes ledger entries out, reads them back, and rebuilds a turn from their changes."""

import json
import logging
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import structlog
from pydantic import ValidationError

from turnbudget.harness.errors import InvalidInput
from turnbudget.harness.ledger import FateChange, LedgerEntry

_OPENING = b'{"version":'
_RANGE = re.compile(r"m(\d+)\.\.m(\d+)")


class LedgerWriter:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path).expanduser().absolute()
        self._lock = threading.Lock()
        if self._path:  # found out now, and not after a model call has been paid for
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.open("ab").close()
            except OSError as error:
                raise InvalidInput(f"cannot write the ledger {path}: {error.strerror}") from error

    def write(self, entry: LedgerEntry) -> None:
        if self._path:
            # As ASCII, so that any id can be written, even one with a lone surrogate.
            fields = entry.model_dump(mode="json", exclude_none=True)
            line = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
            with self._lock, self._path.open("a+b", buffering=0) as file:
                if file.tell():
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else b"\n" + line  # after a torn line
                file.write(line)  # one append, so that processes do not interleave
        if structlog.is_configured():
            structlog.get_logger("turnbudget").info("turn", **entry.model_dump(mode="json"))
        elif (logger := logging.getLogger("turnbudget")).isEnabledFor(logging.INFO):
            # Unconfigured, structlog would print on the host's standard output.
            quiet = structlog.wrap_logger(logger, processors=[structlog.processors.JSONRenderer()])
            quiet.info("turn", **entry.model_dump(mode="json"))


def read_ledger(path: str | os.PathLike[str]) -> Iterator[LedgerEntry]:
    """The entries of a JSON Lines ledger, as a stream. A line torn by a crash is skipped with a warning."""
    with Path(path).open("rb") as lines:
        for number, raw in enumerate(lines, 1):
            if not (line := raw.removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                yield LedgerEntry.model_validate(json.loads(line))
            except ValidationError as error:
                fault = error.errors()[0]
                cause = " ".join([*map(str, fault["loc"]), fault["msg"]])
                raise InvalidInput(f"{path}, line {number}: not a ledger entry: {cause}") from None
            except ValueError:
                if not _OPENING.startswith(line[: len(_OPENING)]):
                    raise InvalidInput(f"{path}, line {number}: not a ledger entry") from None
                warnings.warn(f"{path}, line {number}: skipped an entry that is cut short", stacklevel=2)


def rebuild_turn(entries: Iterable[LedgerEntry], turn: LedgerEntry) -> dict[str, FateChange]:
    """For each message, record, tool and note of `turn`, the change that last set its fate."""
    # A forgotten session starts again at turn 1, so the latest entry of each number is the one meant.
    session = [e for e in entries if (e.tenant, e.session) == (turn.tenant, turn.session)]
    earlier = {e.turn: e for e in sorted(session, key=lambda e: e.time) if e.time <= turn.time}
    chain = [turn]
    while (since := chain[-1].since) is not None:
        if since not in earlier or since >= chain[-1].turn:
            raise InvalidInput(f"turn {turn.turn} builds on turn {since}, which the ledger does not hold")
        chain.append(earlier[since])
    fates: dict[str, FateChange] = {}
    for entry in reversed(chain):
        for change in entry.changes:
            fates.update(dict.fromkeys(expand(change.ids), change))
    return {item_id: change for item_id, change in fates.items() if change.fate != "withdrawn"}


def expand(ids: Iterable[str]) -> Iterator[str]:
    for item_id in ids:
        found = _RANGE.fullmatch(item_id)
        yield from (f"m{i}" for i in range(int(found[1]), int(found[2]) + 1)) if found else [item_id]
