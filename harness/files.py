"""The one place where files become text and JSON, however they were saved."""

import codecs
import gzip
import json
import os
import sys
import zlib
from pathlib import Path
from typing import Any

from turnbudget.harness.errors import InvalidInput

STANDARD_INPUT = "-"


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        data = sys.stdin.buffer.read() if str(path) == STANDARD_INPUT else Path(path).read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    encoding = json.detect_encoding(data)  # UTF-8, -16 or -32, by its mark or its zero bytes
    try:
        text = codecs.decode(data, encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{path}, line {line}: not {encoding} text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json_values(path: str | os.PathLike[str]) -> list[Any]:
    """Every JSON value in the file: one for a document, many for JSON Lines."""
    text, decoder = read_text(path), json.JSONDecoder()
    values: list[Any] = []
    at = 0
    while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise InvalidInput(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            line = text.count("\n", 0, at) + 1
            raise InvalidInput(f"{path}, line {line}: nested too deeply, or a number is too long") from None
        values.append(value)
    if not values:
        raise InvalidInput(f"{path}: the file is empty")
    return values


def read_json(path: str | os.PathLike[str]) -> Any:
    values = read_json_values(path)
    if len(values) > 1:
        raise InvalidInput(f"{path}: expected one JSON document, found {len(values)}")
    return values[0]
