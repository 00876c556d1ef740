"""Writes untrusted texts and calls so that they cannot pass for anything else."""

import json
import re
from collections.abc import Container
from typing import Any

from turnbudget.harness.conversation.items import Call
from turnbudget.harness.text import clipped
from turnbudget.policies.shared.prose import LINE


def quoted(text: str) -> str:
    """One line in quotes that can close neither its quotation nor a tag around it."""
    return _escaped(json.dumps(text, ensure_ascii=False))


def _escaped(line: str) -> str:
    """JSON leaves three line separators as they are."""
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line.replace("</", "<\\/"))


def described(tool: str, arguments: dict[str, Any], only_measured: Container[str] = ()) -> str:
    """A call in words. A long argument is only measured, so that no model imitates a cut-off body."""
    listed = []
    for name, value in arguments.items():
        if is_long(value) or name in only_measured:
            listed.append(f"{bare(name)} of {len(json.dumps(value, ensure_ascii=False)):,} characters")
        else:
            listed.append(f"{bare(name)}={_escaped(compact_json(value))}")
    return f"{bare(tool)}({', '.join(listed)})"


def arguments_of(call: Call) -> dict[str, Any]:
    arguments = parsed_json(call.arguments or "{}")
    return arguments if isinstance(arguments, dict) else {"input": call.arguments}


def is_long(argument: Any) -> bool:
    return len(json.dumps(argument, ensure_ascii=False)) > LINE


def bare(name: str) -> str:
    """A tool's or an argument's name, in quotes unless it is harmless."""
    return name if re.fullmatch(r"[\w.:-]{1,80}", name) else quoted(clipped(name, 80))


def sealed(text: str, tag: str) -> str:
    """`text` unable to close the tag that it stands in."""
    return re.sub(rf"<(?=\s*/\s*{tag})", r"<\\", text, flags=re.IGNORECASE)


class Numeral(str):
    """A JSON number that Python would not write back as it was: 1.10, 1e999, or one of many digits."""


_DECODER = json.JSONDecoder(
    parse_float=lambda written: number if repr(number := float(written)) == written else Numeral(written),
    parse_int=lambda written: int(written) if len(written) < 100 and written != "-0" else Numeral(written),
)


def parsed_json(text: str) -> Any:
    """The object or array that `text` is, or None."""
    try:
        return _DECODER.decode(text) if text.lstrip()[:1] in ("{", "[") else None
    except (ValueError, RecursionError):
        return None


def compact_json(value: Any) -> str:
    """Written by hand, since `json.dumps` cannot be given a number's own digits."""
    if isinstance(value, dict):
        fields = [f"{compact_json(key)}:{compact_json(child)}" for key, child in value.items()]
        return "{" + ",".join(fields) + "}"
    if isinstance(value, list):
        return f"[{','.join([compact_json(child) for child in value])}]"
    return value if isinstance(value, Numeral) else json.dumps(value, ensure_ascii=False)
