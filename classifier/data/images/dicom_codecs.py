"""Chooses the decoder of a compressed DICOM file, and is `pydicom`'s plugin for `imagecodecs`.

Each compression has one decoder, so that the pixels don't depend on what else is installed.
`pydicom`'s own plugins for lossless JPEG need libraries under the GPL.
"""

import contextlib
import functools
from typing import Any

import numpy as np

_PLUGIN = "classifier"
_JPEG_BASELINE, _JPEG_EXTENDED = "1.2.840.10008.1.2.4.50", "1.2.840.10008.1.2.4.51"
_RUN_LENGTH = "1.2.840.10008.1.2.5"
_CODECS = {  # by transfer syntax
    _JPEG_EXTENDED: "jpeg8",
    "1.2.840.10008.1.2.4.57": "jpeg8",  # lossless JPEG
    "1.2.840.10008.1.2.4.70": "jpeg8",
    "1.2.840.10008.1.2.4.80": "jpegls",
    "1.2.840.10008.1.2.4.81": "jpegls",
    **dict.fromkeys((f"1.2.840.10008.1.2.4.{n}" for n in (90, 91, 201, 202, 203)), "jpeg2k"),
}
DECODER_DEPENDENCIES = dict.fromkeys(_CODECS, ("imagecodecs",))


class Unsupported(ValueError):
    """Signals a compression that is not supported, such as a video codec."""


def plugin_for(file: Any) -> str:
    """Returns the name of the `pydicom` plugin for the file, or "" if it is uncompressed."""
    syntax = file.file_meta.TransferSyntaxUID
    if syntax == _JPEG_BASELINE or (syntax == _JPEG_EXTENDED and file.BitsStored == 8):
        return "pillow"
    if syntax in _CODECS:
        _register()
        return _PLUGIN
    if syntax == _RUN_LENGTH:
        return "pydicom"
    if syntax.is_compressed:
        raise Unsupported(f"is a DICOM file in {syntax.name}; save it uncompressed")
    return ""


@functools.cache
def _register() -> None:
    from pydicom.pixels import get_decoder

    for syntax in _CODECS:
        with contextlib.suppress(ValueError):  # Another thread may have just added the plugin.
            get_decoder(syntax).add_plugin(_PLUGIN, (__name__, decode_frame.__name__))


def is_available(syntax: str) -> bool:
    """Tells `pydicom` whether this plugin decodes a transfer syntax."""
    return syntax in _CODECS


def decode_frame(frame: bytes, runner: Any) -> bytes:
    """Decodes one frame for `pydicom`, and refuses a frame whose size differs from the tags."""
    import imagecodecs

    codec = _CODECS[runner.transfer_syntax]
    samples = runner.samples_per_pixel
    shape = (
        (runner.rows, runner.columns) if samples == 1 else (runner.rows, runner.columns, samples)
    )
    bits = runner.get_option(
        "jls_precision", runner.get_option("j2k_precision", runner.bits_stored)
    )
    kind = "i" if codec == "jpeg2k" and runner.get_option("j2k_is_signed") else "u"
    pixels = np.empty(shape, f"{kind}{1 if bits <= 8 else 2}")
    # The codec must not convert the colours, because `pydicom` does so from the tags.
    as_stored = {"colorspace": "RGB", "outcolorspace": "RGB"} if samples > 1 else {}
    options = as_stored if codec == "jpeg8" else {}
    getattr(imagecodecs, f"{codec}_decode")(frame, out=pixels, **options)
    runner.set_option("bits_allocated", 8 * pixels.itemsize)
    runner.set_option("planar_configuration", 0)
    # The codec has already converted these to RGB.
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
        runner.set_option("photometric_interpretation", "RGB")
    return pixels.tobytes()
