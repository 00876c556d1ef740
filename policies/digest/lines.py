"""Breaks a result or an argument into lines that can be quoted alone, each under its headings."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from turnbudget.harness.text import single_spaced
from turnbudget.policies.shared.prose import LINE, PIECE, sentences_of
from turnbudget.policies.shared.quoting import parsed_json
from turnbudget.policies.shared.values import NAMING_KEYS, is_amount, is_id_key, is_status_key, values_in
from turnbudget.policies.shrink.headings import placed_lines
from turnbudget.policies.shrink.spans import GAP_KEY, GAP_LINE, GAP_VALUE

GAP = "[…]"
QUOTE = "\n| "  # starts each line that is not the user's, so that none can pass for an order
EMPTY = ("null", "[]", "{}", '""')
IN_A_LIST = "[]"  # the path of an object in a document that is a list. Its fields are not the document's.
DEPTH = 12

_NUMBERED = re.compile(r"^ *\d+[\t→]", re.MULTILINE)
_GAP_AND_INDENT = re.compile(rf"^({GAP_LINE.pattern}\n)([ \t]+)", re.MULTILINE)
_NEEDS_QUOTES = re.compile(r"^$|, |=")


class Line(NamedTuple):
    """A line of text, or the fields of one JSON object."""

    text: str
    under: tuple[int, ...] = ()  # the places of the lines that head it, without which it would mislead
    indent: int = 0
    is_label: bool = False  # it says nothing but what the lines under it are
    path: str = ""  # the keys that lead to it in a JSON document
    record: str = ""  # the id of its object, such as "order_id=7"
    fields: tuple[tuple[str, str], ...] = ()


class _Place(NamedTuple):
    """Where in a JSON document a node stands."""

    path: str = ""
    label: str = ""  # the part of the path that no heading has shown yet
    under: tuple[int, ...] = ()
    depth: int = 0

    def inside(self, key: str) -> "_Place":
        path, label = (f"{start}.{key}".strip(".") for start in (self.path, self.label))
        return _Place(path, label, self.under, self.depth + 1)

    def below(self, heading: int) -> "_Place":
        return _Place(self.path, "", (*self.under, heading), self.depth)


def lines_in(value: Any, is_sample: bool = False) -> tuple[Line, ...]:
    """The lines of a text, or of parsed JSON. A sample of a large text gets a label for each of its gaps."""
    writer = _SampleLines() if is_sample else _Lines()
    writer.add(value, _Place())
    return tuple(writer.lines)


class _Lines:
    def __init__(self) -> None:
        self.lines: list[Line] = []

    def add(self, node: Any, place: _Place) -> None:
        if place.depth >= DEPTH:
            return
        if isinstance(node, str):
            if document := parsed_json(node):
                self.add(document, place._replace(depth=place.depth + 1) if place.path else place)
            else:
                self._text(node, self._labelled(place))
        elif isinstance(node, dict) and _is_keyed_by_id(node):
            self._list(list(node.values()), place)
        elif isinstance(node, dict):
            self._object(node, place)
        elif isinstance(node, list):
            self._list(node, place)

    def _append(self, text: str, place: _Place, **details: Any) -> _Place:
        """Adds a line, and returns the place for lines that it heads."""
        self.lines.append(Line(text, place.under, path=place.path, **details))
        return place.below(len(self.lines) - 1)

    def _labelled(self, place: _Place) -> _Place:
        return self._append(f"{place.label}:", place, is_label=True) if place.label else place

    def _text(self, text: str, place: _Place) -> None:
        unnumbered, numbers = _NUMBERED.subn("", text)
        if numbers > 0.8 * text.count("\n") > 0:  # a file viewer's numbers hide indentation and repeats
            text = unnumbered
        starts = []  # a long line becomes several
        for line, headings, indent in placed_lines(text, values_in):
            starts.append(len(self.lines))
            under = place.under + tuple(map(starts.__getitem__, headings))
            for piece in sentences_of(line) if len(line) > LINE else [line]:
                self.lines.append(Line(piece, under, indent, path=place.path))

    def _list(self, node: list[Any], place: _Place) -> None:
        for run in _runs([_shown(child) for child in node if _is_scalar(child)]):
            self._append(f"{place.label or 'list'}: {', '.join(run)}", place)
        children = [child for child in node if not _is_scalar(child)]
        if rows := _table(children):
            self._rows(rows, place)
        else:
            for child in children:
                self.add(child, place._replace(path=place.path or IN_A_LIST, depth=place.depth + 1))

    def _rows(self, rows: Sequence["_Object"], place: _Place) -> None:
        columns = list(rows[0].fields)
        id_keys = _id_keys(rows[0].fields)
        id_key = next((key for key in id_keys if len({row.fields[key] for row in rows}) == len(rows)), None)
        place = self._append(f"{place.label or 'rows'} ({', '.join(columns)}):", place, is_label=True)
        for fields, nested in rows:
            text = ", ".join([fields[column] for column in columns])
            record = f"{id_key}={fields[id_key]}" if id_key else ""
            self._nested(nested, self._append(text, place, record=record, fields=tuple(fields.items())))

    def _object(self, node: dict[str, Any], place: _Place) -> None:
        fields, nested = _split(node)
        record = next((f"{key}={fields[key]}" for key in _id_keys(fields)), "")
        heading = None
        for run in _field_runs(fields):
            label = f"{place.label}: " if place.label and not heading else ""
            text = label + ", ".join(map("=".join, run))
            below = self._append(text, heading or place, record=record, fields=run)
            # An object inside the document may be one of many, and its parts must not pass for another's.
            heading = heading or (below if place.depth else None)
        self._nested(nested, heading or place)

    def _nested(self, nested: dict[str, Any], place: _Place) -> None:
        for key, child in nested.items():
            self.add(child, place.inside(key))


class _SampleLines(_Lines):
    def add(self, node: Any, place: _Place) -> None:
        if place.depth >= DEPTH:
            self._gap(place)
        elif isinstance(node, dict | list):
            for is_gap, run in itertools.groupby(node.items() if isinstance(node, dict) else node, _is_gap):
                if is_gap:
                    self._gap(place)
                else:
                    super().add(type(node)(run), place)
        else:
            super().add(node, place)

    def _gap(self, place: _Place) -> None:
        self._append(GAP, place, is_label=True)

    def _text(self, text: str, place: _Place) -> None:
        first = len(self.lines)
        # Indented like the line after it, a gap closes none of that line's headings.
        super()._text(_GAP_AND_INDENT.sub(r"\2\1\2", text), place)
        self.lines[first:] = [
            line._replace(text=GAP, is_label=True) if GAP_LINE.fullmatch(line.text) else line
            for line in self.lines[first:]
        ]


def _is_gap(entry: Any) -> bool:
    """Of a row in a list, or of a key with its value."""
    if isinstance(entry, tuple):
        return entry[0].startswith(GAP_KEY) and _is_gap(entry[1])
    return isinstance(entry, str) and bool(GAP_VALUE.fullmatch(entry))


class _Object(NamedTuple):
    fields: dict[str, str]  # those that are small enough to stand in the object's line
    nested: dict[str, Any]


def _split(node: dict[str, Any]) -> _Object:
    found = _Object({}, {})
    for key, child in node.items():
        is_list = isinstance(child, list) and all(map(_is_scalar, child))
        if _is_scalar(child) or child == {} or (is_list and len(_shown(child)) <= LINE):
            found.fields[_shown(key)] = _shown(child)
        else:
            found.nested[_shown(key)] = child
    return found


def _id_keys(fields: dict[str, str]) -> list[str]:
    """The fields that may tell an object from others: by their names, or a first one with a code."""
    first = [key for key, value in list(fields.items())[:1] if values_in(value) and not is_amount(value)]
    return [*filter(is_id_key, fields), *first]


def _is_keyed_by_id(node: dict[str, Any]) -> bool:
    return bool(node) and all(isinstance(row, dict) and key in row.values() for key, row in node.items())


def _table(nodes: Sequence[Any]) -> list[_Object]:
    """The objects, if they have the same fields and can therefore share a header."""
    if len(nodes) < 2 or not all(isinstance(node, dict) for node in nodes):
        return []
    rows = [_split(node) for node in nodes]
    for key in list(rows[0].nested):
        # An inner object that has the same fields in every row gives them columns of their own.
        inner = [_split(child) for row in rows if isinstance(child := row.nested.get(key), dict)]
        if len(inner) == len(rows) and _are_alike(inner) and not any(each.nested for each in inner):
            for row, each in zip(rows, inner, strict=True):
                del row.nested[key]
                row.fields.update({f"{key}.{name}": value for name, value in each.fields.items()})
    return (
        rows if _are_alike(rows) and all(sum(map(len, row.fields.values())) <= PIECE for row in rows) else []
    )


def _are_alike(rows: Sequence[_Object]) -> bool:
    return bool(rows[0].fields) and all(row.fields.keys() == rows[0].fields.keys() for row in rows)


def _field_runs(fields: dict[str, str]) -> Iterator[tuple[tuple[str, str], ...]]:
    """The fields of each line. A wide object has lines for its ids and status, its details and its blanks."""
    naming: list[tuple[str, str]] = []
    details: list[tuple[str, str]] = []
    blanks: list[tuple[str, str]] = []
    is_wide = sum(len(key) + len(value) + 3 for key, value in fields.items()) > LINE
    for key, value in fields.items():
        is_naming = is_id_key(key.removesuffix("s")) or is_status_key(key) or key in NAMING_KEYS
        is_naming = is_naming or (not naming and not details and bool(values_in(value)))
        if is_wide and value in EMPTY:
            blanks.append((key, value))
        elif is_wide and not is_naming:
            details.append((key, value))
        else:
            naming.append((key, value))
    for pairs in (naming, details, blanks):
        remaining = iter(pairs)
        for run in _runs(list(map("=".join, pairs))):
            yield tuple(itertools.islice(remaining, len(run)))


def _runs(texts: Sequence[str]) -> Iterator[list[str]]:
    """As many of the texts at a time as a row holds."""
    run: list[str] = []
    length = 0
    for text in texts:
        if run and length + len(text) > PIECE:
            yield run
            run, length = [], 0
        run.append(text)
        length += len(text) + 2
    if run:
        yield run


def _is_scalar(node: Any) -> bool:
    if isinstance(node, str):
        return len(node) <= LINE and "\n" not in node
    return not isinstance(node, (dict, list))


def _shown(value: Any) -> str:
    if isinstance(value, str):
        if value.isidentifier():  # as most keys are
            return value
        return single_spaced(json.dumps(value, ensure_ascii=False) if _NEEDS_QUOTES.search(value) else value)
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(value) if type(value) in (int, float) else json.dumps(value)
