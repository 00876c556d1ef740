"""Prices media by type and size, never by the length of its encoding.

The provider is not known here, so each price is the higher of the common ones.
"""

import base64
import binascii
import io
import math
import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

IMAGES = {"image", "image_url", "input_image", "computer_screenshot", "image_generation_call"}
AUDIO = {"audio", "input_audio"}
FILES = {"file", "input_file", "document", "video", "input_video", "media", "item_reference"}

UNKNOWN_SIZE = 1600  # about a full-size image or one dense page
LOW_DETAIL = 85
AUDIO_BYTES_PER_TOKEN = 250  # 64 kbit/s at 32 tokens a second
VIDEO_BYTES_PER_TOKEN = 400  # 1 Mbit/s at 300 tokens a second
TEXT_BYTES_PER_TOKEN = 3
FILE_BYTES_PER_PAGE = 100_000
PAGE = 2300  # a PDF page is sent as its text and its picture

_PAYLOAD_KEYS = (
    "data",
    "base64",
    "file_data",
    "url",
    "image_url",
    "audio_url",
    "video_url",
    "result",
    "source",
    "input_audio",
    "file",
)
_PDF_PAGE = re.compile(rb"/Type\s*/Page\b")


def is_media(block: Mapping[str, Any]) -> bool:
    kind, source = block.get("type"), block.get("source")
    written = isinstance(source, Mapping) and source.get("type") in ("text", "content")
    return kind in IMAGES or kind in AUDIO or (kind in FILES and not written and "text" not in block)


def media_tokens(block: Mapping[str, Any]) -> int:
    found = _flatten(block)
    mime, data = _payload(found)
    if block["type"] in IMAGES or mime.startswith("image/"):
        return LOW_DETAIL if found.get("detail") == "low" else _image_tokens(data)
    if not data:
        return UNKNOWN_SIZE
    if block["type"] in AUDIO or mime.startswith("audio/"):
        return math.ceil(len(data) / AUDIO_BYTES_PER_TOKEN)
    if block["type"] in ("video", "input_video") or mime.startswith("video/"):
        return math.ceil(len(data) / VIDEO_BYTES_PER_TOKEN)
    if mime.startswith("text/") or mime.endswith(("json", "xml")):
        return math.ceil(len(data) / TEXT_BYTES_PER_TOKEN)
    pages = len(_PDF_PAGE.findall(data))
    return pages * PAGE or math.ceil(len(data) / FILE_BYTES_PER_PAGE) * UNKNOWN_SIZE


def _flatten(block: Mapping[str, Any]) -> dict[str, Any]:
    """Each format nests the same few fields under a different key."""
    found = dict(block)
    for key in _PAYLOAD_KEYS:
        if isinstance(block.get(key), Mapping):
            found.update(block[key])
    return found


def _payload(found: Mapping[str, Any]) -> tuple[str, bytes]:
    mime = str(found.get("mime_type") or found.get("media_type") or "")
    value = next((found[key] for key in _PAYLOAD_KEYS if isinstance(found.get(key), str | bytes)), b"")
    if isinstance(value, bytes):
        return mime, value
    if value.startswith("data:"):
        header, _, value = value.partition(",")
        mime = header.removeprefix("data:").split(";")[0]
    elif "://" in value[:16]:
        return mime, b""
    try:
        return mime, base64.b64decode(value + "==")
    except (binascii.Error, ValueError):
        return mime, b""


def _image_tokens(data: bytes) -> int:
    try:
        with Image.open(io.BytesIO(data)) as image:  # reads the header only
            width, height = image.size
    except (OSError, ValueError, Image.DecompressionBombError):
        return UNKNOWN_SIZE
    scale = min(1, 2048 / max(width, height), 768 / min(width, height))
    tiles = math.ceil(width * scale / 512) * math.ceil(height * scale / 512)
    patches = math.ceil(width / 28) * math.ceil(height / 28)
    return max(85 + 170 * tiles, min(patches, 4784))  # OpenAI's tiles, Anthropic's patches
