"""Looks into the caller's own objects, which may be dicts or any SDK's models."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from turnbudget.harness.errors import MAX_DEPTH, InvalidInput, NestedTooDeeply, naming

Fields = Mapping[str, Any]

_ATOMS = (str, int, float)
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


def to_json(value: Any) -> str:
    return _ENCODER.encode(value)


def json_object(text: Any) -> dict[str, Any]:
    """Empty for anything that is not the JSON of an object."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def json_objects_in(reply: str) -> Iterator[dict[str, Any]]:
    """Each whole object, at any depth. Models put fences, lists and prose around them, and may be cut off."""
    for brace in re.finditer(r'\{\s*"', reply):
        with contextlib.suppress(ValueError, RecursionError):
            yield json.JSONDecoder(strict=False).raw_decode(reply, brace.start())[0]


def leaves(value: Any) -> Iterator[Any]:
    """All that is neither a dict nor a list, at any depth and the last first."""
    pending = [value]
    while pending:
        if isinstance(node := pending.pop(), dict | list):
            pending += node.values() if isinstance(node, dict) else node
        else:
            yield node


def texts_in(value: Any) -> list[str]:
    return [leaf.strip() for leaf in leaves(value) if isinstance(leaf, str)]


def plain(value: Any, levels: int = MAX_DEPTH) -> Any:
    """A copy made of dicts and lists alone. Strings are shared, so comparing it is cheap.

    Raises `NestedTooDeeply` if there are more than `levels` of them, one inside the other.
    """
    if value is None or isinstance(value, _ATOMS):
        return value
    if type(value) is dict or isinstance(value, Mapping):
        below = _one_level_down(levels)
        return {key: child if type(child) is str else plain(child, below) for key, child in value.items()}
    if isinstance(value, list | tuple):
        below = _one_level_down(levels)
        return [plain(child, below) for child in value]
    if isinstance(value, BaseModel):
        return plain(_dumped(value), levels)
    return value


def _one_level_down(levels: int) -> int:
    if not levels:
        raise NestedTooDeeply
    return levels - 1


def check_depth(value: Any) -> None:
    """Raises `NestedTooDeeply` for a value past the limit, such as a body that was parsed."""
    plain(value)


def check_json_depth(text: str) -> None:
    """Like `check_depth`, for the JSON in a text. Any other text passes, such as a patch or broken JSON."""
    if text.count("[") + text.count("{") > MAX_DEPTH:
        with naming("its arguments"), contextlib.suppress(json.JSONDecodeError):
            check_depth(json.loads(text, parse_int=str))  # Python refuses to convert very long integers


def as_mapping(message: Any) -> Fields:
    """The fields of a dict, of an SDK's model, or of a pair of a role and its content."""
    if isinstance(message, Mapping):
        return message
    if isinstance(message, BaseModel):
        return _dumped(message)
    if isinstance(message, tuple) and len(message) == 2:
        return {"role": message[0], "content": message[1]}
    raise InvalidInput(f"expected a dict or a LangChain message, not {type(message).__name__}")


def field(holder: Any, *path: str) -> Any:
    """The value under these keys or attributes, one inside the other, or None."""
    for name in path:
        holder = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
    return holder


def number(holder: Any, *path: str) -> int:
    return known_number(holder, *path) or 0


def known_number(holder: Any, *path: str) -> int | None:
    found = field(holder, *path)
    return found if isinstance(found, int) else None


def has_number(holder: Any, *names: str) -> bool:
    return any(isinstance(field(holder, name), int) for name in names)


def _dumped(model: BaseModel) -> dict[str, Any]:
    """Leaves out what an SDK adds for its caller and never sends, such as a parsed reply."""
    unsent = getattr(type(model), "__api_exclude__", None) and model.__api_exclude__  # type: ignore[attr-defined]
    return model.model_dump(exclude_none=True, by_alias=True, exclude=unsent or None, warnings=False)
