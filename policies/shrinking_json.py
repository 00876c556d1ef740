"""Cuts a JSON document down to valid JSON that still holds its ends, its errors and its values."""

import json
from collections.abc import Callable, Set
from typing import Any

from turnbudget.harness.ranking import terms
from turnbudget.harness.view import View
from turnbudget.policies.excerpts import LINE, importance, naming_key, values_in
from turnbudget.policies.outline import Chooser, Node
from turnbudget.policies.text import is_error, with_gaps

DETAIL = 0.1  # the worth of an ordinary field, where one that holds a value has 1
ERROR = 20
ENVELOPE = 2  # a short field of the document itself, such as a total or a cursor, speaks for all rows
MATCH = 3  # the factor for a row that holds the user's words
ROWS = 400  # from each end of a list, apart from rows with errors or matches


def pruned_json(document: Any, room: int, known: Set[str], asked: set[str], view: View) -> str | None:
    """Values in `known` are shown elsewhere. Rows with terms in `asked` come first."""
    tree = _Tree(known, asked, lambda text: view.prefix(text, max(LINE // 4, room // 4)))
    root = Node("", None, shown=True)
    try:
        tree.grow(root, None, document, 1.0)
    except RecursionError:
        return None
    Chooser(tree.weights, room, view.count).fill(root)
    return _compact(tree.value(root.children[0])) if root.children[0].shown else None


def _compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class _Tree:
    def __init__(self, known: Set[str], asked: set[str], start_of: Callable[[str], str]) -> None:
        self.weights: dict[str, float] = {}
        self._known, self._asked, self._start_of = known, asked, start_of
        self._held: dict[Node, tuple[Any, Any]] = {}  # a node's key or index, and its value

    def grow(self, parent: Node, key: str | int | None, value: Any, weight: float) -> None:
        label = f"{_compact(key)}:" if isinstance(key, str) else ""
        if isinstance(value, dict):
            name = naming_key(value)
            text = f"{label}{_compact({name: value[name]} if name else {})},"
            node = parent.add(text, self._weighed(value[name] if name else "", weight))
            rows = [(field, child) for field, child in value.items() if field != name]
            is_table = len(rows) > 40 or (len(rows) > 4 and all(isinstance(c, dict) for _, c in rows))
        elif isinstance(value, list):
            node, rows, is_table = parent.add(f"{label}[],"), list(enumerate(value)), True
        else:
            if isinstance(value, str) and len(value) > LINE and (start := self._start_of(value)) != value:
                value = f"{start[: len(start) * 2 // 3]} […] {value[-len(start) // 3 :]}"
            text = f"{label}{_compact(value)},"
            values = self._weighed(value, weight)
            worth = (
                ERROR if is_error(text) else weight * DETAIL * (0.1 if value is None else 1 + len(text) / 40)
            )
            if label and parent.parent and not parent.parent.parent and len(text) <= LINE // 2:
                worth = max(worth, weight * ENVELOPE)
            node, rows, is_table = parent.add(text, values, worth), [], False
        self._held[node] = (key, value)
        for place, (field, child) in enumerate(rows):
            factor = self._row_factor(child, min(place, len(rows) - 1 - place)) if is_table else 1
            if factor:
                self.grow(node, field, child, weight * factor)

    def _weighed(self, scalar: Any, weight: float) -> set[str]:
        values = values_in(str(scalar)) - self._known
        self.weights.update({v: max(weight * importance(v), self.weights.get(v, 0)) for v in values})
        return values

    def _row_factor(self, row: Any, from_end: int) -> float:
        text = _compact(row)
        if is_error(text):
            return MATCH * MATCH
        name = row.get(naming_key(row)) if isinstance(row, dict) else None
        if name and not self._asked.isdisjoint(terms(str(name))):
            return MATCH
        return 1 / (1 + from_end / 10) if from_end < ROWS else 0

    def value(self, node: Node) -> Any:
        whole = self._held[node][1]
        kept = {self._held[child][0]: self.value(child) for child in node.children if child.shown}
        if isinstance(whole, dict):
            name = naming_key(whole)
            return {key: kept.get(key, child) for key, child in whole.items() if key in kept or key == name}
        if isinstance(whole, list):
            # Gaps are marked where they are, so that the last row shown is never taken for the last one.
            return [kept[i] if i >= 0 else f"[{-i} cut]" for i in with_gaps(list(kept), len(whole))]
        return whole
