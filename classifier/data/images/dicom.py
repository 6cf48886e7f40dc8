"""Reads a DICOM file's first frame as a viewer shows it.

Tags hold patients' details, so only a hash of the patient's id leaves this module. For the same
reason, no message from `pydicom` is passed on.
"""

import io
import struct
import zlib
from typing import Any

import numpy as np
from PIL import Image

from classifier.data.examples import digest
from classifier.data.images import dicom_codecs
from classifier.data.images.rasters import Raster, TooLarge, check_size

_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_GREY = ("MONOCHROME1", "MONOCHROME2")
_MAX_INFLATED_BYTES = 512 * 2**20
_PLACEHOLDER_IDS = (b"", b"anonymous", b"anonymized", b"anonymised", b"anon", b"unknown", b"0")
# A window or lookup table maps these values to outputs that include its darkest and brightest.
_EVERY_VALUE = np.r_[-(2**31), -(2**15) : 2**16, 2**31]


class NoPixels(ValueError):
    """Signals a DICOM file without an image, such as a report, a plan or an index."""


def is_dicom(data: bytes) -> bool:
    return data[128:132] == b"DICM"


def may_be_bare_dicom(data: bytes) -> bool:
    """Tells whether the data may be an older DICOM file, which has no signature.

    Such a file starts with the tags of group 2 or 8.
    """
    return data[:2] in (b"\x02\0", b"\x08\0", b"\0\x08") and b"\x28\0" in data[:100_000]


def read(data: bytes, uses_window: bool, max_values: int) -> tuple[Raster, int]:
    """Returns the first frame's rescaled values, and a hash of the patient's id or else 0.

    `uses_window` applies the file's own window or VOI lookup table, if it has one.
    """
    try:
        with np.errstate(all="ignore"):
            file = _parse(data)
            return _raster(file, uses_window, max_values), _patient_hash(file)
    except (NoPixels, TooLarge, dicom_codecs.Unsupported):
        raise
    except Exception:
        raise ValueError("is a DICOM file that is cut off or damaged") from None


def _parse(data: bytes) -> Any:
    import pydicom

    if pydicom.uid.DeflatedExplicitVRLittleEndian.encode() in data[:2000]:
        _check_inflated_size(data)
    file = pydicom.dcmread(io.BytesIO(data), force=True)
    if not any(tag in file for tag in _PIXEL_TAGS):
        if "Rows" in file:
            raise EOFError
        raise NoPixels("is a DICOM file without an image")
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit, is_little_endian = file.original_encoding
        uid = pydicom.uid
        explicit = uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else explicit
    return file


def _check_inflated_size(data: bytes) -> None:
    """Refuses a file that inflates past the limit, since `pydicom` would inflate any amount."""
    (group_length,) = struct.unpack_from("<I", data, 140)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    size = 0
    for start in range(144 + group_length, len(data), 2**14):
        size += len(inflater.decompress(data[start : start + 2**14]))
        if size > _MAX_INFLATED_BYTES:
            raise TooLarge(f"inflates to over the limit of {_MAX_INFLATED_BYTES >> 20} MiB")
    if not inflater.eof:
        raise EOFError


def _raster(file: Any, uses_window: bool, max_values: int) -> Raster:
    from pydicom.pixels import apply_color_lut, apply_modality_lut, apply_voi_lut

    # The rescaling and the window make several copies in float64.
    check_size(file.Rows, file.Columns, file.SamplesPerPixel, max_values // 4)
    values = _first_frame(file)
    if file.PhotometricInterpretation not in _GREY:
        bits = file.BitsStored
        if file.PhotometricInterpretation == "PALETTE COLOR":
            values = apply_color_lut(values, file)[..., :3]
            bits = 8 if values.max() < 256 else 16
        return Raster(values.reshape(file.Rows, file.Columns, 3), (1, 2, 3), (0, 2**bits - 1))
    _use_functional_groups(file)
    own_range = None
    no_data = file.get("PixelPaddingValue")
    if values.dtype.kind != "f" and file.BitsStored <= 8:
        lowest = -(2 ** (file.BitsStored - 1)) if file.PixelRepresentation else 0
        own_range = _finite_range(apply_modality_lut(lowest + np.arange(2**file.BitsStored), file))
    values = apply_modality_lut(values, file)
    no_data = apply_modality_lut(np.array([no_data]), file)[0] if isinstance(no_data, int) else None
    if uses_window and _has_window(file):
        file.BitsStored = file.get("BitsStored", 32)  # Float images don't state this.
        file.PixelRepresentation = file.get("PixelRepresentation", 0)
        values = np.rint(values).astype(np.int64) if file.get("VOILUTSequence") else values
        values = apply_voi_lut(values, file)
        own_range = _finite_range(apply_voi_lut(_EVERY_VALUE, file))
    is_inverted = file.PhotometricInterpretation == "MONOCHROME1"
    grey = values.reshape(file.Rows, file.Columns, 1)
    return Raster(grey, (1,), own_range, is_inverted, no_data)


def _first_frame(file: Any) -> np.ndarray:
    from pydicom.encaps import get_frame
    from pydicom.pixels import pixel_array

    plugin = dicom_codecs.plugin_for(file)
    if plugin == "pillow":
        # Pillow would decode a frame of whatever size the frame's own header states.
        frame = get_frame(file.PixelData, 0, number_of_frames=int(file.get("NumberOfFrames") or 1))
        if Image.open(io.BytesIO(frame)).size != (file.Columns, file.Rows):
            raise ValueError
    return pixel_array(file, index=0, decoding_plugin=plugin)


def _use_functional_groups(file: Any) -> None:
    """Copies an enhanced file's rescaling and window to the top level, where `pydicom` looks."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for first_frame in file.get(groups, [])[:1]:
            for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                for item in first_frame.get(name, [])[:1]:
                    file.update(item)


def _has_window(file: Any) -> bool:
    width = np.ravel(file.get("WindowWidth") or 0)[0]
    has_centre = file.get("WindowCenter") not in (None, "")
    return bool(file.get("VOILUTSequence")) or (has_centre and width > 0)


def _finite_range(values: np.ndarray) -> tuple[float, float]:
    if not -np.inf < values.min() < values.max() < np.inf:
        raise ValueError
    return float(values.min()), float(values.max())


def _patient_hash(file: Any) -> int:
    """Hashes the patient's id. Returns 0 if the id is missing or is a placeholder.

    The id is read as raw bytes, because `pydicom` would quote a malformed id in a warning.
    """
    raw = getattr(file.get_item("PatientID"), "value", None) or b""
    patient_id = (raw if isinstance(raw, bytes) else str(raw).encode()).strip(b" \0")
    return 0 if patient_id.lower() in _PLACEHOLDER_IDS else digest(patient_id)
