"""Brings the tables that an earlier release made to the present version."""

import contextlib
import json
import re
from dataclasses import replace
from datetime import date
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, LargeBinary, bindparam, column, delete, inspect, select, table, update

from turnbudget.harness.conversation.edits import CheckedFact, EditLog, ModelSummary, Note
from turnbudget.harness.conversation.items import span_of
from turnbudget.harness.stores.sql.chain import ARCHIVE_FIELD, RowChain
from turnbudget.harness.stores.sql.schema import (
    FEEDBACK,
    HISTORY,
    ITEMS,
    OUTCOMES,
    PARENTS,
    PLAYBOOKS,
    SCHEMA,
    SESSIONS,
    STATES,
    TALLIES,
    USES,
    VERDICTS,
    decode,
    encode,
    row_key,
    stored_json,
)

_OLD = table(SESSIONS.name, column("session"), column("state_turn"), column("state", LargeBinary))
_IS_CONTENTS = ITEMS.c.item == ""  # the archive's row that listed the others
_ARCHIVE_INDEX = select(ITEMS.c.body).where(ITEMS.c.session == bindparam("key"), _IS_CONTENTS)
_SESSION = select(_OLD, _ARCHIVE_INDEX.scalar_subquery().label("contents")).where(
    _OLD.c.session == bindparam("key")
)
_SQLITE_DROPS_COLUMNS = (3, 35)
_RENAMED_IN_VERSION_3 = {"held": "compacted_early", "unthinking": "thinking_removed", "cuts": "reported_cuts"}
_LOG = TypeAdapter(EditLog)


def upgrade_from_version_1(connection: Connection) -> None:
    """Moves each session's state and list of contents into a chain, within the caller's transaction.

    A worker checks the version only when it connects. The archive's table gets a new name and the state's
    column goes, so that an old worker that is still connected fails rather than misreads.
    """
    is_postgresql = connection.dialect.name == "postgresql"
    if is_postgresql:  # or an old worker could commit to a session that was already moved
        connection.exec_driver_sql(f"LOCK TABLE {SESSIONS.name}")
    connection.exec_driver_sql(f"ALTER TABLE turnbudget_archive RENAME TO {ITEMS.name}")
    STATES.create(connection)
    for session in connection.scalars(select(_OLD.c.session).where(_OLD.c.state.is_not(None))).all():
        _move(connection, session)
    if is_postgresql or (connection.dialect.server_version_info or ()) >= _SQLITE_DROPS_COLUMNS:
        connection.exec_driver_sql(f"ALTER TABLE {SESSIONS.name} DROP COLUMN state")
    else:
        connection.execute(update(_OLD).values(state=None))
    connection.execute(update(SCHEMA).values(version=2))


def _move(connection: Connection, session: str) -> None:
    """One session at a time, so that no statement outlasts the timeout however large the store is."""
    old = connection.execute(_SESSION, {"key": session}).one()
    try:
        values = {**decode(old.state), ARCHIVE_FIELD: decode(old.contents or b"[[],0,0]")}
    except (TypeError, ValueError):  # a damaged session stays unreadable, and stops no other
        fingerprint, body = "damaged", old.state
    else:
        _, first = RowChain().after_writing({name: stored_json(value) for name, value in values.items()})
        fingerprint, body = first.fingerprint, first.body
    row = {"session": session, "turn": old.state_turn, "fingerprint": fingerprint, "body": body}
    connection.execute(STATES.insert(), row)
    connection.execute(delete(ITEMS).where(ITEMS.c.session == session, _IS_CONTENTS))


def upgrade_from_version_2(connection: Connection) -> None:
    """A column of the states gets a new name, so that an old worker that is still connected fails."""
    if connection.dialect.name == "postgresql":  # or an old worker could write rows that are never moved
        names = ", ".join(each.name for each in (SESSIONS, TALLIES, FEEDBACK))
        connection.exec_driver_sql(f"LOCK TABLE {names}")
    for new in (HISTORY, VERDICTS, PLAYBOOKS, PARENTS, OUTCOMES):
        new.create(connection)
    binary = LargeBinary().compile(connection.dialect)
    connection.exec_driver_sql(f"ALTER TABLE {USES.name} ADD COLUMN trial {binary}")
    if any(each["name"] == "stamp" for each in inspect(connection).get_columns(STATES.name)):
        connection.exec_driver_sql(f"ALTER TABLE {STATES.name} RENAME COLUMN stamp TO fingerprint")
        connection.exec_driver_sql(f"ALTER TABLE {STATES.name} ADD COLUMN reported BIGINT")
    for session in connection.scalars(select(SESSIONS.c.session)).all():
        for upgrade in (_upgrade_state, _upgrade_archive):
            with contextlib.suppress(KeyError, TypeError, ValueError):  # what is damaged stops nothing else
                upgrade(connection, session)
    _move_playbook_history(connection)
    connection.execute(update(SCHEMA).values(version=3))


def _upgrade_archive(connection: Connection, session: str) -> None:
    rows = []
    for row in connection.execute(select(ITEMS).filter_by(session=session)):
        item = decode(row.body)
        item["fingerprint"] = item.pop("digest")
        rows.append({"name": row.item, "body": encode(item)})
    if rows:
        connection.execute(update(ITEMS).filter_by(session=session, item=bindparam("name")), rows)


def _upgrade_state(connection: Connection, session: str) -> None:
    """Replaces the session's chain by one row, with the fields' new names and the data of its notes."""
    rows = connection.execute(select(STATES).filter_by(session=session).order_by(STATES.c.turn)).all()
    if not rows:
        return
    chain = RowChain()
    for row in rows:
        chain = chain.after_reading(row.fingerprint, row.body)
    texts = {_RENAMED_IN_VERSION_3.get(name, name): text for name, text in chain.texts.items()}
    if texts.pop("ceiling_untried", None) == "true":  # only a ceiling that has helped is saved now
        del texts["ceiling"]
    log = _LOG.validate_python(json.loads(texts["log"]))
    log = replace(log, notes={note_id: with_data(note) for note_id, note in log.notes.items()})
    _, first = RowChain().after_writing(texts | {"log": stored_json(_LOG.dump_python(log))})
    connection.execute(delete(STATES).filter_by(session=session))
    connection.execute(
        STATES.insert(), row._asdict() | {"fingerprint": first.fingerprint, "body": first.body}
    )


def _move_playbook_history(connection: Connection) -> None:
    """Version 2 kept the history among the tallies and the feedback, packed into JSON lists."""

    def unpacked(packed: list[Any]) -> tuple[str, dict[str, Any]]:
        _, subject, day, kind, among = packed
        return subject, {"day": date.fromisoformat(day), "kind": kind, "among": among}

    for playbook in connection.scalars(select(TALLIES.c.playbook).distinct()).all():
        tallies, feedback = (select(each).filter_by(playbook=playbook) for each in (TALLIES, FEEDBACK))
        if not isinstance(decode(connection.execute(tallies.limit(1)).one().name), list):
            continue
        days, verdicts = [], []
        for row in connection.execute(tallies):
            name, heading = unpacked(decode(row.name))
            counts = {"used": row.used, "helped": row.helped, "harmed": row.harmed}
            days.append(
                {"playbook": playbook, "entry": row_key(name), "name": encode(name)} | heading | counts
            )
        for row in connection.execute(feedback):
            verdict, heading = unpacked(json.loads(row.verdict))
            verdicts.append(row._asdict() | heading | {"verdict": verdict})
        for old, new, rows in ((TALLIES, HISTORY, days), (FEEDBACK, VERDICTS, verdicts)):
            if rows:
                connection.execute(new.insert(), rows)
                connection.execute(delete(old).filter_by(playbook=playbook))


# ---- Up to version 2, a stored note was only text ----

_STRING = r'"(?:[^"\\]|\\.)*"'
_SUMMARY = re.compile(
    r"<summary>\nA model's summary of [^\n]*?(?: It ends at m(?P<through>\d+),[^\n]*)?\n"
    rf"(?P<text>{_STRING})\n(?:- [^\n]*\n)*</summary>"
)
_FACT = re.compile(rf"^- ({_STRING}) \((m\d+) (.+?): ({_STRING})\)$", re.MULTILINE)
_EXCERPTS = re.compile(r"^<(digest|recalled)>\n.*\n</\1>\Z", re.DOTALL | re.MULTILINE)
_RESULT = re.compile(r"(?:returned|failed):(?: \[…\])?\n\| ")
_ENTRY = re.compile(r"^(m\d+) (.*?)(?=(?:\n\[…\])?\n(?:m\d+ |</\w+>\Z))", re.DOTALL | re.MULTILINE)


def with_data(note: Note) -> Note:
    """Reads a built-in policy's kind, quotes and summary from its text. Any other note stays as it is."""
    quotes: list[tuple[str, int, int]] = []
    if summary := _SUMMARY.match(note.text):
        facts = list(_FACT.finditer(summary[0]))
        quotes += ((fact[2], *fact.span(4)) for fact in facts)
        last_folded = max((span_of(source).stop - 1 for source in note.sources), default=-1)
        written = ModelSummary(
            json.loads(summary["text"]),
            tuple(CheckedFact(json.loads(fact[1]), fact[2], fact[3], json.loads(fact[4])) for fact in facts),
            int(summary["through"] or last_folded),
        )
        note = note._replace(kind="summary", summary=written)
    if excerpts := _EXCERPTS.match(note.text, summary.end() + 1 if summary else 0):
        calls = {f"m{n}": f"m{span_of(step).start}" for step in note.sources for n in span_of(step)}
        for entry in _ENTRY.finditer(note.text, excerpts.start()):
            # An entry stands under the id of its result, even if it shows only the call.
            shown = [calls.get(entry[1], entry[1]), *([entry[1]] if _RESULT.search(entry[2]) else [])]
            quotes += ((source, *entry.span(2)) for source in dict.fromkeys(shown))
        note = note._replace(kind="digest" if excerpts[1] == "digest" else "recalled")
    return note._replace(quotes=tuple(quotes)) if note.kind else note
