"""The tables of an SQL store. Their keys are hashes of names, and their values are JSON in binary columns."""

import hashlib
import json
from typing import Any

from pydantic_core import to_jsonable_python
from sqlalchemy import BigInteger, Column, Date, Double, Integer, LargeBinary, MetaData, Table, Text

VERSION = 3  # of the tables and of the JSON in them

METADATA = MetaData()

SCHEMA = Table("turnbudget_schema", METADATA, Column("version", Integer, primary_key=True))

# A row for each session, which every write to that session locks.
SESSIONS = Table(
    "turnbudget_sessions",
    METADATA,
    Column("session", Text, primary_key=True),
    Column("turns", BigInteger, nullable=False, server_default="0"),
    Column("state_turn", BigInteger, nullable=False, server_default="0"),
    Column("notes", LargeBinary),
    Column("spent", LargeBinary),
    Column("expires", Double, index=True),  # in Unix time, by the database's clock
)

# Each session's state, as the rows of a `RowChain` in the order of their turns.
STATES = Table(
    "turnbudget_states",
    METADATA,
    Column("session", Text, primary_key=True),
    Column("turn", BigInteger, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("reported", BigInteger),  # the provider's count of that turn's request, which comes after the row
)

# The items of each session's archive, which only the model's tools need. Its state lists them in order.
ITEMS = Table(
    "turnbudget_items",
    METADATA,
    Column("session", Text, primary_key=True),
    Column("item", Text, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

# Which sessions are nested in which, so that deleting one reaches them. A parent need have no row of its own.
PARENTS = Table(
    "turnbudget_parents",
    METADATA,
    Column("session", Text, primary_key=True),
    Column("parent", Text, primary_key=True, index=True),
    Column("name", LargeBinary, nullable=False),  # the session's, by which caches and other journals know it
)

# How much more the provider counts than the builder, for each pair of counter and model.
CALIBRATIONS = Table(
    "turnbudget_calibrations",
    METADATA,
    Column("name", Text, primary_key=True),
    Column("factor", Double, nullable=False),
)

# One for each recent write over a network, by which a client learns that it went through.
RECEIPTS = Table(
    "turnbudget_receipts",
    METADATA,
    Column("receipt", Text, primary_key=True),
    Column("time", Double, nullable=False, index=True),
)

# The playbook's journal starts here, with the totals of each entry.
TALLIES = Table(
    "turnbudget_tallies",
    METADATA,
    Column("playbook", Text, primary_key=True),
    Column("entry", Text, primary_key=True),
    Column("name", LargeBinary, nullable=False),
    Column("last_used", Date),
    *(Column(name, BigInteger, nullable=False) for name in ("used", "helped", "harmed", "revision")),
    Column("folds", LargeBinary),
)

# A row for each turn that was sent entries.
USES = Table(
    "turnbudget_uses",
    METADATA,
    Column("playbook", Text, nullable=False),
    Column("session", Text, nullable=False, index=True),
    Column("turn", BigInteger, nullable=False),
    Column("time", Text, nullable=False),  # ISO 8601, in UTC
    Column("rules", LargeBinary, nullable=False),
    Column("trial", LargeBinary),
)

# How each session of a playbook's trial ended. A row outlasts its session, as the counts do.
OUTCOMES = Table(
    "turnbudget_outcomes",
    METADATA,
    Column("playbook", Text, primary_key=True),
    Column("draw", Text, primary_key=True),
    Column("time", Double, nullable=False),  # of the first verdict, in seconds since 1970
    Column("outcome", LargeBinary, nullable=False),
)

# A row for each verdict on an entry.
FEEDBACK = Table(
    "turnbudget_feedback",
    METADATA,
    Column("playbook", Text, primary_key=True),
    Column("occasion", Text, primary_key=True),
    Column("entry", Text, primary_key=True),
    Column("session", Text, index=True),
    Column("verdict", Text, nullable=False),
)

# What the journal counted for each entry on each day, which curation weighs as evidence.
HISTORY = Table(
    "turnbudget_history",
    METADATA,
    Column("playbook", Text, primary_key=True),
    Column("entry", Text, primary_key=True),
    Column("day", Date, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("among", Integer, primary_key=True),
    Column("name", LargeBinary, nullable=False),
    *(Column(name, BigInteger, nullable=False) for name in ("used", "helped", "harmed")),
)

# The one verdict of each session that an entry's history holds, so that a later one can replace it.
VERDICTS = Table(
    "turnbudget_verdicts",
    METADATA,
    Column("playbook", Text, primary_key=True),
    Column("occasion", Text, primary_key=True),
    Column("entry", Text, primary_key=True),
    Column("session", Text, index=True),
    Column("verdict", Text, nullable=False),
    Column("day", Date, nullable=False),
    Column("kind", Text, nullable=False),
    Column("among", Integer, nullable=False),
)

# The playbooks that have no name of their own, numbered within each file name.
PLAYBOOKS = Table(
    "turnbudget_playbooks",
    METADATA,
    Column("file", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    *(Column(name, LargeBinary, nullable=False) for name in ("rules", "places", "in_repository")),
)

OF_A_SESSION = (SESSIONS, STATES, ITEMS, PARENTS, USES, FEEDBACK, VERDICTS)


def stored_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_jsonable)


def encode(value: Any) -> bytes:
    """JSON as bytes, because a text column takes neither NUL nor a lone surrogate."""
    return stored_json(value).encode(errors="surrogatepass")


def decode(data: bytes) -> Any:
    return json.loads(data.decode(errors="surrogatepass"))


def row_key(*names: str | None) -> str:
    """Names of any length and characters, as a key that an index can hold. None is not ""."""
    return hashlib.blake2b(encode(names), digest_size=20).hexdigest()


def _jsonable(value: Any) -> Any:
    """A set is sorted, so that its text changes no more than its members do."""
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else to_jsonable_python(value)
