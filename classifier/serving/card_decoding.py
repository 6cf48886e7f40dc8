"""Generates model card code that turns a medical or multi-band file into an export's input."""

from classifier.data.examples import Trait
from classifier.data.images.rasters import PixelOptions

_DICOM = """import pydicom
from PIL import Image, ImageOps
from pydicom.pixels import apply_modality_lut, apply_voi_lut, pixel_array

file = pydicom.dcmread("scan.dcm")
values = apply_modality_lut(pixel_array(file, index=0), file)
{range}
if file.PhotometricInterpretation == "MONOCHROME1":
    black, white = white, black
values = np.atleast_3d(values){bands}"""
_WINDOW = """black, white = 0, 2**file.BitsStored - 1
if file.get("WindowWidth") or file.get("VOILUTSequence"):
    values = apply_voi_lut(values, file)
    shown = apply_voi_lut(np.r_[-(2**31), -(2**15) : 2**16, 2**31], file)
    black, white = float(shown.min()), float(shown.max())"""
_TIFF = """import tifffile
from PIL import Image, ImageOps

values = np.atleast_3d(tifffile.imread("image.tif"))
if values.shape[0] < values.shape[2]:  # the file has its bands first
    values = np.moveaxis(values, 0, 2)
values = values{bands}
{range}"""
_PICTURE = """import imagecodecs
from PIL import Image, ImageOps

values = np.atleast_3d(imagecodecs.imread("image.png")){bands}
{range}"""
_SCALING = """
scaled = np.nan_to_num((values.astype(float) - black) / (white - black)).clip(0, 1)
pixels = np.rint(255 * scaled).astype(np.uint8)
image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)))"""


def decoding_lines(traits: Trait, options: PixelOptions) -> str | None:
    """Returns Python code that decodes a file into an RGB `image`, as training did.

    Returns None if the model was trained on ordinary 8-bit images, which need no special code.
    """
    if not traits & (Trait.SCALED | Trait.SEVERAL_BANDS):
        return None
    bands = options.chosen_bands
    band_selection = f"[..., {[band - 1 for band in bands]}]" if bands else "[..., :3]"
    black, white = options.value_range or (0, 2 ** (options.bit_depth or 8) - 1)
    range_code = f"black, white = {black!r}, {white!r}"
    if Trait.DICOM in traits:
        template = _DICOM
        if not options.value_range:
            range_code = _WINDOW
    elif Trait.TIFF_VALUES in traits:
        template = _TIFF
    else:
        template = _PICTURE
    return template.format(range=range_code, bands=band_selection) + _SCALING
