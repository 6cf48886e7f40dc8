"""Recognises common formats that are not supported, and says how to convert each."""

import os
import re
from collections.abc import Collection, Iterable

from classifier.data.sources.layouts import sidecars
from classifier.runtime.files import files_at

WRITE_A_TABLE = (
    "Write a table with the columns path, label and perhaps split, and name it as the data."
)
_SAVE_IMAGES = "Save its images as files, in a folder for each class."
_FROM_PYTHON = "Load it in Python, and pass data=(images, labels); or save it as .npz."
# Each pattern of a file's name has the format's description, and the way to convert it.
_FORMATS = {
    r".*\.mat": ("a MATLAB file", f"Open it with scipy.io.loadmat. {WRITE_A_TABLE}"),
    r".*\.(h5|hdf5?)": ("an HDF5 file", _FROM_PYTHON),
    r".*\.npy": ("one NumPy array", _FROM_PYTHON),
    r".*\.(pkl|pickle|p|pt|pth)|(data|test)_batch(_\d)?": ("a Python pickle", _FROM_PYTHON),
    r".*\.arrow": ("an Arrow file", "Convert it with the `to_parquet` method of its data set."),
    r".*\.l?mdb": ("an LMDB database", _SAVE_IMAGES),
    r".*\.rec": ("MXNet's RecordIO", _SAVE_IMAGES),
    r".*\.(nii(\.gz)?|nrrd|mh[ad])": ("a NIfTI, NRRD or MetaImage volume", _SAVE_IMAGES),
    r".*\.(svs|ndpi|mrxs|czi|nd2)": ("a microscope's own format", _SAVE_IMAGES),
    r".*\.(mp4|avi|mov|mkv|webm)": ("a video", "Save frames as files, in a folder for each class."),
    r".*\.(rar|7z)": ("a RAR or 7-Zip archive", "Unpack it, and name the folder."),
}


def describe(files: Iterable[str]) -> str | None:
    """Returns a message about the first file in an unsupported format, or None if there is none."""
    for path in files:
        name = os.path.basename(path)
        for pattern, (description, fix) in _FORMATS.items():
            if re.fullmatch(pattern, name, re.IGNORECASE):
                return f"{name} is {description}, which is not read. {fix}"
    return None


def describe_labels(images: Collection[str], others: Collection[str]) -> str | None:
    """Returns a message if the images' labels seem to be in `others`, in an unsupported format."""
    if by_image := sidecars.by_image(images, others):
        example = min(by_image.values())
        return (
            f"Each image has a file such as {os.path.basename(example)}, in "
            f"{format_of_sidecar(example)}, which is not read. {WRITE_A_TABLE}"
        )
    without_extension = (path for path in images if not os.path.splitext(path)[1])
    return describe([*others, *without_extension])


def format_of_sidecar(path: str) -> str:
    """Names the format of one image's annotation file, judging by how the file starts."""
    start = files_at(path).read_range(path, 0, 2000)
    if b"<annotation" in start:
        return "Pascal VOC's format"
    if b'"shapes"' in start:
        return "LabelMe's format"
    is_yolo = path.endswith(".txt") and re.match(rb"\s*(\d+( +[-\d.e]+){4}|$)", start)
    return "YOLO's detection format" if is_yolo else "an unknown format"
