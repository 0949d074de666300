"""Images for the model. Their bytes are hostile, so only the container is read, and never a pixel decoded.

An image that a provider rejects would stay in the history and fail every later request. So the limits are the
strictest of the providers', and a file that was cut short is refused.
"""

import re
import struct
import zlib
from base64 import b64encode
from dataclasses import dataclass, field

MAX_BYTES = (5 << 20) * 3 // 4  # Anthropic takes 5 MiB of base64.
MAX_SIDE = 8000
_DAMAGED = "the image is damaged or cut short"
_ANIMATED = "the image is animated: save one frame as a PNG"
_JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


@dataclass(frozen=True)
class Image:
    media_type: str
    base64: str
    size: tuple[int, int] = field(default=(0, 0), compare=False)  # The width and height, if they are known.

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def image_of(content: bytes) -> Image | None:
    """None unless this is a PNG, JPEG, GIF or WebP. Raises ValueError for one that cannot be sent to a model."""
    kind = next((kind for kind, (magic, _) in _FORMATS.items() if re.match(magic, content, re.DOTALL)), None)
    if not kind or b"\0" not in content:  # Text may start with "GIF89a".
        return None
    if len(content) > MAX_BYTES:
        raise ValueError(
            f"the image has {len(content):,} bytes, over the limit of {MAX_BYTES:,}: scale it down"
        )
    try:
        width, height = _FORMATS[kind][1](content)
    except (IndexError, struct.error):
        raise ValueError(_DAMAGED) from None
    if not (width and height):
        raise ValueError(_DAMAGED)
    if max(width, height) > MAX_SIDE:
        raise ValueError(f"the image is {width}x{height}, over the limit of {MAX_SIDE} a side: scale it down")
    return Image(f"image/{kind}", b64encode(content).decode(), (width, height))


def _png_size(content: bytes) -> tuple[int, int]:
    position, kinds = 8, list[bytes]()
    while kinds[-1:] != [b"IEND"]:
        length, kind = struct.unpack_from(">I4s", content, position)
        end = position + 8 + length
        if struct.unpack_from(">I", content, end)[0] != zlib.crc32(content[position + 4 : end]):
            raise ValueError(_DAMAGED)
        kinds.append(kind)
        position = end + 4
    if kinds[0] != b"IHDR" or b"IDAT" not in kinds:
        raise ValueError(_DAMAGED)
    return struct.unpack_from(">II", content, 16)


def _jpeg_size(content: bytes) -> tuple[int, int]:
    position = 2
    while content[position] == 0xFF and (marker := content[position + 1]) not in _JPEG_FRAME_MARKERS:
        position += 1 if marker == 0xFF else 2 + struct.unpack_from(">H", content, position + 2)[0]
    if content[position] != 0xFF or content.find(b"\xff\xd9", position) < 0:
        raise ValueError(_DAMAGED)
    height, width = struct.unpack_from(">HH", content, position + 5)
    return width, height


def _gif_size(content: bytes) -> tuple[int, int]:
    def palette_length(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    position, frames = 13 + palette_length(content[10]), 0
    while (block := content[position]) in b",!":  # A frame, or an extension.
        frames += block == ord(",")
        position += 11 + palette_length(content[position + 9]) if block == ord(",") else 2
        while content[position]:
            position += 1 + content[position]
        position += 1
    if frames != 1:
        raise ValueError(_ANIMATED if frames else _DAMAGED)
    return struct.unpack_from("<HH", content, 6)


def _webp_size(content: bytes) -> tuple[int, int]:
    length, kind = struct.unpack_from("<I4x4s", content, 4)
    if len(content) < length + 8 or kind not in (b"VP8 ", b"VP8L", b"VP8X"):
        raise ValueError(_DAMAGED)
    if kind == b"VP8 ":
        width, height = struct.unpack_from("<HH", content, 26)
        return width & 0x3FFF, height & 0x3FFF
    if kind == b"VP8L":
        (bits,) = struct.unpack_from("<I", content, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    flags, width, height = struct.unpack_from("<B3x3s3s", content, 20)
    if flags & 2:
        raise ValueError(_ANIMATED)
    return int.from_bytes(width, "little") + 1, int.from_bytes(height, "little") + 1


_FORMATS = {
    "png": (rb"\x89PNG\r\n\x1a\n", _png_size),
    "jpeg": (rb"\xff\xd8\xff", _jpeg_size),
    "gif": (rb"GIF8[79]a", _gif_size),
    "webp": (rb"RIFF....WEBP", _webp_size),
}
