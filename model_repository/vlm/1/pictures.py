"""Reads the `image` input: a file's bytes, the same as base64, or a URL."""

import base64
import binascii
import io
import re
import threading
import time
import urllib.request
from concurrent.futures import Future, wait
from dataclasses import dataclass
from http.client import HTTPException

from decoupled import BadRequest
from PIL import Image, ImageOps

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


@dataclass(frozen=True)
class PictureReader:
    allow_urls: bool
    url_seconds: float
    max_bytes: int
    max_pixels: int

    def read(self, value: bytes) -> Image.Image:
        if re.match(rb"(?i)[a-z][a-z0-9+.-]*://", value):
            value = self._fetch(value.decode(errors="replace"))
        else:
            value = _without_base64(value)
        if len(value) > self.max_bytes:
            raise BadRequest(f"the image is larger than {self.max_bytes} bytes")
        try:
            picture = Image.open(io.BytesIO(value), formats=_FORMATS)
            if picture.width * picture.height > self.max_pixels:
                raise Image.DecompressionBombError
            return _as_rgb(ImageOps.exif_transpose(picture))
        except Image.DecompressionBombError:
            raise BadRequest(f"the image has more than {self.max_pixels} pixels") from None
        except (OSError, ValueError, SyntaxError):
            raise BadRequest(f"the image is not a whole file in {', '.join(_FORMATS)}") from None

    def _fetch(self, url: str) -> bytes:
        if not self.allow_urls:
            raise BadRequest(
                "this model does not fetch URLs: send the image's bytes, or set allow_image_urls "
                "in its config (fastnn serve --allow-image-urls)"
            )
        if not url.lower().startswith(("http://", "https://")):
            raise BadRequest("an image URL must start with http:// or https://")
        # A socket's timeout covers one read, so a server that drips could hold the request.
        result: Future[bytes] = Future()
        threading.Thread(target=self._download, args=(url, result), daemon=True).start()
        if not wait([result], self.url_seconds).done:
            raise BadRequest(f"the image did not arrive within {self.url_seconds:g} s")
        return result.result()

    def _download(self, url: str, result: Future[bytes]) -> None:
        deadline = time.monotonic() + self.url_seconds + 1
        # Without urllib's other handlers, a redirect cannot lead to ftp: or file:.
        opener = urllib.request.OpenerDirector()
        for kind in ("Proxy", "Unknown", "HTTP", "HTTPS", "HTTPRedirect", "HTTPDefaultError"):
            opener.add_handler(getattr(urllib.request, f"{kind}Handler")())
        opener.add_handler(urllib.request.HTTPErrorProcessor())
        try:
            with opener.open(url, timeout=self.url_seconds + 1) as response:
                body = bytearray()
                while len(body) <= self.max_bytes and time.monotonic() < deadline:
                    if not (chunk := response.read1(65536)):
                        break
                    body += chunk
            result.set_result(bytes(body))
        except (OSError, ValueError, HTTPException) as error:
            result.set_exception(BadRequest(f"the image could not be fetched: {error}"))


def _without_base64(value: bytes) -> bytes:
    """HTTP's generate endpoints carry only text. No image file is itself valid base64."""
    try:
        return base64.b64decode(re.sub(rb"^data:[^,]*;base64,", b"", value), validate=True)
    except binascii.Error:
        return value


def _as_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I;16"):  # converting would clip all but the darkest to white
        picture = picture.point(lambda level: level / 257)
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
