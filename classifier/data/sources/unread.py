"""Names the formats that people bring and that we don't read, with what to do instead."""

import os
import re
from collections.abc import Collection, Iterable

from classifier.data.sources.layouts import sidecars
from classifier.runtime.files import files_at

WRITE_A_TABLE = "Write a table with the columns path, label and perhaps split, and name that."
_SAVE_IMAGES = "Save its images as files, in a folder for each class."
_FROM_PYTHON = "Load it in Python, and pass data=(images, labels); or save it as .npz."
_FORMATS = {  # by a pattern of the file's name
    r".*\.mat": ("a MATLAB file", f"Open it with scipy.io.loadmat. {WRITE_A_TABLE}"),
    r".*\.(h5|hdf5?)": ("an HDF5 file", _FROM_PYTHON),
    r".*\.npy": ("one NumPy array", _FROM_PYTHON),
    r".*\.(pkl|pickle|p|pt|pth)|(data|test)_batch(_\d)?": ("a Python pickle", _FROM_PYTHON),
    r".*\.arrow": ("an Arrow file", "Save the data set with its to_parquet."),
    r".*\.l?mdb": ("an LMDB database", _SAVE_IMAGES),
    r".*\.rec": ("MXNet's RecordIO", _SAVE_IMAGES),
    r".*\.(nii(\.gz)?|nrrd|mh[ad])": ("a NIfTI, NRRD or MetaImage volume", _SAVE_IMAGES),
    r".*\.(svs|ndpi|mrxs|czi|nd2)": ("a microscope's own format", _SAVE_IMAGES),
    r".*\.(mp4|avi|mov|mkv|webm)": ("a video", "Save frames as files, in a folder for each class."),
    r".*\.(rar|7z)": ("a RAR or 7-Zip archive", "Unpack it, and name the folder."),
}


def describe(files: Iterable[str]) -> str | None:
    """Returns sentences on the first of the files whose format is known and not read."""
    for path in files:
        for pattern, (what, fix) in _FORMATS.items():
            if re.fullmatch(pattern, name := os.path.basename(path), re.IGNORECASE):
                return f"{name} is {what}, which is not read. {fix}"
    return None


def describe_labels(images: Collection[str], others: Collection[str]) -> str | None:
    """Returns sentences on where these images' labels seem to be, if that is not read."""
    if beside := sidecars.of_most(images, others):
        example = min(beside.values())
        return (
            f"Each image has a file such as {os.path.basename(example)}, in "
            f"{format_of_sidecar(example)}, which is not read. {WRITE_A_TABLE}"
        )
    without_endings = (path for path in images if not os.path.splitext(path)[1])
    return describe([*others, *without_endings])


def format_of_sidecar(path: str) -> str:
    start = files_at(path).read_range(path, 0, 2000)
    if b"<annotation" in start:
        return "Pascal VOC's format"
    if b'"shapes"' in start:
        return "LabelMe's format"
    is_yolos = path.endswith(".txt") and re.match(rb"\s*(\d+( +[-\d.e]+){4}|$)", start)
    return "YOLO's detection format" if is_yolos else "a format of its own"
