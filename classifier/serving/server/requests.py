"""Reads the images from a request, within size limits. No part of a request is used as a path."""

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
from classifier.runtime.packages import reason_of
from classifier.serving import inputs

MAX_BODY_BYTES = 32 * 2**20
MAX_PIXELS = 64_000_000
MAX_IMAGES = 64
_BODY_TIMEOUT_SECONDS = 60
_INPUT_NAMES = {"serving_default": "image_bytes", "serve_pixels": "images"}  # by signature


class Upload(NamedTuple):
    """Holds one image as it was sent."""

    name: str | None
    data: bytes
    is_decoded: bool = False  # True if sent as pixels, so that the pixel options do not apply


class Instances(NamedTuple):
    """Holds the images of a TensorFlow Serving request, and which format the request used."""

    uploads: list[Upload]
    is_row_format: bool  # True for `instances`, and False for the columnar `inputs`


async def body_of(request: Request) -> bytes:
    """Reads a request's body within the size and time limits, and decompresses it if gzipped."""
    too_large = HTTPException(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise HTTPException(
            408, f"the body took over {_BODY_TIMEOUT_SECONDS} seconds to arrive."
        ) from None
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("gzip", "x-gzip"):
        raise HTTPException(415, f"Content-Encoding: {encoding[:40]} is not supported. Use gzip.")
    try:
        with gzip.open(io.BytesIO(body)) as file:
            unpacked = await asyncio.to_thread(file.read, MAX_BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise HTTPException(400, "the body is not valid gzip data, or is truncated.") from None
    if len(unpacked) > MAX_BODY_BYTES:
        raise too_large
    return unpacked


async def uploads_of(request: Request) -> list[Upload]:
    """Returns the files of a multipart form, or else the whole body as one image."""
    body = await body_of(request)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return [Upload(None, body)]

    async def replay_body() -> Message:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, replay_body).form(max_files=MAX_IMAGES) as form:
            files = (field for _, field in form.multi_items() if not isinstance(field, str))
            uploads = [Upload(file.filename, await file.read()) for file in files]
    except AnyHTTPException as error:
        raise (_too_many_images() if "Too many files" in error.detail else error) from None
    if not uploads:
        raise HTTPException(400, "the form has no files. With curl, use -F image=@photo.jpg.")
    return uploads


def instances_of(body: bytes) -> Instances:
    """Parses the JSON body of a TensorFlow Serving predict request."""
    try:
        payload = dict(json.loads(body))
        (key,) = payload.keys() & {"instances", "inputs"}
        input_name = _INPUT_NAMES[payload.get("signature_name") or "serving_default"]
        values = list(_unwrap(payload[key], input_name))
        if len(values) > MAX_IMAGES:
            raise _too_many_images()
        uploads = [
            _parse_instance(f"instance {index}", _unwrap(value, input_name), input_name)
            for index, value in enumerate(values)
        ]
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        uploads = []
    if not uploads:
        raise HTTPException(
            400,
            'the body should be JSON of the form {"instances": [{"b64": "..."}]}. To send arrays '
            'of pixels as the instances, add "signature_name": "serve_pixels".',
        )
    return Instances(uploads, is_row_format=key == "instances")


def _unwrap(value: Any, input_name: str) -> Any:
    """Returns `x` from `{input_name: x}` or from a bare `x`. TensorFlow Serving accepts both."""
    return value[input_name] if isinstance(value, dict) and input_name in value else value


def _parse_instance(name: str, value: Any, input_name: str) -> Upload:
    """Converts one instance, which is a base64 file or nested lists of pixels, to an `Upload`."""
    if input_name == "image_bytes":
        return Upload(name, base64.b64decode(value["b64"], "-_"))
    pixels = np.array(value)
    if pixels.ndim != 3 or pixels.dtype.kind != "i" or not 0 <= pixels.min() <= pixels.max() < 256:
        raise HTTPException(400, "an image should be an [H, W, C] array of integers from 0 to 255.")
    image = next(inputs.expand(pixels.astype(np.uint8), None, PixelOptions()))
    return Upload(name, image.read()[0], image.is_decoded)


def checked(uploads: list[Upload], options: PixelOptions) -> list[bytes]:
    """Checks each upload, and returns the images in an encoding that the model can decode.

    A bad image raises an HTTP error. Call this inside `formats.decoders_prepared`.
    """
    files = []
    for name, data, is_decoded in uploads:
        upload_options = PixelOptions() if is_decoded else options
        try:
            converted = formats.check(data, upload_options, max_pixels=MAX_PIXELS).converted
        except Exception as error:  # the decoders raise errors of many kinds
            status = 413 if isinstance(error, TooLarge) else 400
            raise HTTPException(status, f"{name or 'the body'}: {reason_of(error)}") from None
        files.append(converted or data)
    return files


def _too_many_images() -> HTTPException:
    return HTTPException(413, f"a request may have at most {MAX_IMAGES} images. Split it up.")
