"""Prices media by type and size, never by the length of its encoding.

Where the model is not known, each price is the higher of the common ones.
"""

import base64
import binascii
import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from urllib.parse import unquote_to_bytes

from PIL import Image

from turnbudget.harness.counting.pdf import pdf_pages

if TYPE_CHECKING:
    from turnbudget.harness.counting.counter import Framing

ImagePrice = Callable[[int, int], int]  # from the width and the height

MediaKind = Literal["image", "audio", "video", "file", "reference"]  # a reference is to a stored item

UNSEEN_IMAGE = (1792, 700)  # as many tiles as an image can have, and a full-size image's patches
AUDIO_BYTES_PER_TOKEN = 250  # 64 kbit/s at 32 tokens a second
VIDEO_BYTES_PER_TOKEN = 400  # 1 Mbit/s at 300 tokens a second
TEXT_BYTES_PER_TOKEN = 3
FILE_BYTES_PER_PAGE = 100_000


class Media(NamedTuple):
    kind: MediaKind
    payload: Any = b""  # bytes, base64 or a URL; anything else stands for content that cannot be seen
    mime: str = ""
    name: str = ""
    detail: str = ""  # OpenAI's detail or Gemini's media resolution, in lower case

    @property
    def mention(self) -> tuple[str, ...]:
        """What a digest says of it, once it has left the request."""
        if self.kind == "reference":
            return ()
        return (self.kind, self.name) if self.name and self.kind in ("file", "video") else (self.kind,)


def kind_of(mime: str) -> MediaKind:
    kinds: tuple[MediaKind, ...] = ("image", "audio", "video")
    return next((kind for kind in kinds if mime.startswith(f"{kind}/")), "file")


def base64_length(payload: Any) -> int:
    """The same for the bytes that an SDK holds as for the text that it sends."""
    return 4 * math.ceil(len(payload) / 3) if isinstance(payload, bytes) else len(str(payload or ""))


@dataclass(frozen=True, eq=False)
class ImagePricing:
    """An `ImagePrice` that also knows what each level of detail costs."""

    default: ImagePrice
    by_detail: Mapping[str, ImagePrice] = field(default_factory=dict)
    unseen: tuple[int, int] = UNSEEN_IMAGE  # the size to assume where it cannot be read

    def __call__(self, width: int, height: int) -> int:
        return self.default(width, height)


def tiles(base: int, each: int) -> ImagePrice:
    def price(width: int, height: int) -> int:
        scale = min(1, 2048 / max(width, height), 768 / min(width, height))
        return base + each * math.ceil(width * scale / 512) * math.ceil(height * scale / 512)

    return price


def patches(side: int, most: float = math.inf, each: float = 1, longest: float = math.inf) -> ImagePrice:
    """`each` tokens for each of at most `most` squares, once no edge is over `longest` pixels."""

    def price(width: int, height: int) -> int:
        edge = max(width, height)
        across, down = (math.ceil(length * min(edge, longest) / (edge * side)) for length in (width, height))
        return math.ceil(each * min(most, across * down))

    return price


def flat(tokens: int) -> ImagePrice:
    return lambda width, height: tokens


def highest(*prices: ImagePrice) -> ImagePrice:
    return lambda width, height: max(price(width, height) for price in prices)


_common_price = highest(tiles(85, 170), patches(28, 4784))  # OpenAI's, Anthropic's
unscaled_price = highest(_common_price, patches(32, each=1.2))  # the newest GPT models read every pixel
any_models_price = ImagePricing(
    _common_price,
    {"original": unscaled_price, "ultra_high": flat(2240), "media_resolution_ultra_high": flat(2240)},
)


def media_tokens(media: Media, rates: "Framing") -> int:
    mime, data = _decoded(media)
    kind = media.kind
    # Gateways take documents, audio and video in an image's block too.
    if kind == "file" or (kind == "image" and mime.startswith(("application/pdf", "audio/", "video/"))):
        kind = kind_of(mime)
    if kind == "image":
        return _image_tokens(data, media.detail, rates)
    if not data:
        return rates.unknown_media
    if kind == "audio":
        return math.ceil(len(data) / AUDIO_BYTES_PER_TOKEN)
    if kind == "video":
        return math.ceil(len(data) / VIDEO_BYTES_PER_TOKEN)
    named_as_text = mime.startswith("text/") or mime.endswith(("json", "xml"))
    if not named_as_text and b"%PDF-" in data[:1024]:  # readers allow some bytes before the header
        return pdf_pages(data) * rates.page
    if named_as_text or b"\0" not in data:  # binary formats are full of zero bytes, and text has none
        return math.ceil(len(data) / TEXT_BYTES_PER_TOKEN)
    return math.ceil(len(data) / FILE_BYTES_PER_PAGE) * rates.unknown_media


def _decoded(media: Media) -> tuple[str, bytes]:
    """Its type and its bytes, which are empty if only a link or an id was given."""
    mime, value = media.mime, media.payload
    if not isinstance(value, str):
        return mime, bytes(value) if isinstance(value, bytes | bytearray) else b""
    if value.startswith("data:"):
        header, _, value = value.partition(",")
        mime = header.removeprefix("data:").split(";")[0]
        if not header.lower().endswith(";base64"):
            return mime, unquote_to_bytes(value.encode(errors="replace"))
    elif "://" in value[:16]:
        return mime, b""
    try:
        return mime, base64.urlsafe_b64decode(value + "==")  # which takes the standard alphabet too
    except (binascii.Error, ValueError):
        return mime, b""


def _image_tokens(data: bytes, detail: str, rates: "Framing") -> int:
    if detail == "low" and rates.low_detail is not None:
        return rates.low_detail
    pricing = rates.image if isinstance(rates.image, ImagePricing) else ImagePricing(rates.image)
    price = pricing.by_detail.get(detail, pricing.default)
    return math.ceil(price(*(_image_size(data) or pricing.unseen)))


def _image_size(data: bytes) -> tuple[int, int] | None:
    try:
        with Image.open(io.BytesIO(data)) as image:  # reads the header only
            return image.size
    except Exception:  # each of Pillow's readers has its own errors for a file that it cannot take
        return None
