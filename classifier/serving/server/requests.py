"""The images in a request, within its limits. Nothing in one is ever taken for a path."""

import asyncio
import base64
import gzip
import io
import json
import zlib
from typing import Any, NamedTuple

import numpy as np
from fastapi import HTTPException, Request
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import Message

from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions, TooLarge
from classifier.serving import inputs

MOST_BYTES = 32 * 2**20
MOST_PIXELS = 64_000_000
MOST_FILES = 64
_BODY_SECONDS = 60


class Upload(NamedTuple):
    """Holds one image as it was sent."""

    name: str | None
    data: bytes
    is_decoded: bool = False  # whether it was sent as the pixels that the model is to see


async def body_of(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {MOST_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body took over {_BODY_SECONDS} seconds.") from None
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("gzip", "x-gzip"):
        raise HTTPException(415, f"Content-Encoding: {encoding[:40]} is not supported. Use gzip.")
    try:
        with gzip.open(io.BytesIO(body)) as file:
            unpacked = await asyncio.to_thread(file.read, MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise HTTPException(400, "the body is not whole gzip data.") from None
    if len(unpacked) > MOST_BYTES:
        raise too_large
    return unpacked


async def uploads_of(request: Request) -> list[Upload]:
    """The files of a form, or else the body itself."""
    body = await body_of(request)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [Upload(None, body)]

    async def again() -> Message:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, again).form(max_files=MOST_FILES) as form:
            files = (each for _, each in form.multi_items() if not isinstance(each, str))
            found = [Upload(file.filename, await file.read()) for file in files]
    except AnyHTTPException as error:
        raise (_too_many() if "Too many files" in error.detail else error) from None
    if not found:
        raise HTTPException(400, "the form has no files. With curl, use -F image=@photo.jpg.")
    return found


def instances_of(body: bytes) -> tuple[list[Upload], bool]:
    """Of TensorFlow Serving's JSON; and whether it is in rows, and not in columns."""
    try:
        asked = dict(json.loads(body))
        (key,) = asked.keys() & {"instances", "inputs"}
        name = _INPUTS[asked.get("signature_name") or "serving_default"]
        values = list(_named(asked[key], name))
        if len(values) > MOST_FILES:
            raise _too_many()
        files = [_upload(f"instance {n}", _named(x, name), name) for n, x in enumerate(values)]
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        files = []
    if not files:
        raise HTTPException(400, f"the body should be {_FORMS}.")
    return files, key == "instances"


_FORMS = '{"instances": [{"b64": "..."}]}, or have pixels and "signature_name": "serve_pixels"'
_INPUTS = {"serving_default": "image_bytes", "serve_pixels": "images"}


def _named(value: Any, name: str) -> Any:
    return value[name] if isinstance(value, dict) and name in value else value


def _upload(name: str, value: Any, input_name: str) -> Upload:
    if input_name == "image_bytes":
        return Upload(name, base64.b64decode(value["b64"], "-_"))
    pixels = np.array(value)
    if pixels.ndim != 3 or pixels.dtype.kind != "i" or not 0 <= pixels.min() <= pixels.max() < 256:
        raise HTTPException(400, "an image should be [H, W, C] of whole numbers from 0 to 255.")
    image = next(inputs.expand(pixels.astype(np.uint8), None, PixelOptions()))
    return Upload(name, image.read(), image.is_decoded)


def checked(uploads: list[Upload], options: PixelOptions) -> list[bytes]:
    """As the model can decode them. Call it under `formats.decoders_prepared`."""
    files = []
    for name, data, is_decoded in uploads:
        its_options = PixelOptions() if is_decoded else options
        try:
            converted = formats.check(data, its_options, most_pixels=MOST_PIXELS).converted
        except Exception as error:  # the decoders raise errors of many kinds
            status = 413 if isinstance(error, TooLarge) else 400
            raise HTTPException(status, f"{name or 'the body'}: {error}") from None
        files.append(converted or data)
    return files


def _too_many() -> HTTPException:
    return HTTPException(413, f"a request has at most {MOST_FILES} images.")
