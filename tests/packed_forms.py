"""Writes twelve tiny images in each format that packs arrays, and writes attribute lists."""

import numpy as np

import forms

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 4, 4, 1), np.uint8)
LABELS = np.arange(12) % 3
PARTS = {"train": slice(6), "validation": slice(6, 9), "test": slice(9, 12)}
ARRAYS = {}


def arrays(function):
    """Registers a function that writes the images and returns their `data_dir`."""
    ARRAYS[function.__name__] = function
    return function


@arrays
def medmnist():
    pairs = zip(("train", "val", "test"), PARTS.values(), strict=True)
    stored = {}
    for name, part in pairs:
        stored |= {f"{name}_images": IMAGES[part, ..., 0], f"{name}_labels": LABELS[part, None]}
    np.savez_compressed("data.npz", **stored)
    return "data.npz"


@arrays
def keras_in_a_folder():
    stored = {f"x_{name}": IMAGES[part] for name, part in PARTS.items()}
    np.savez(
        forms.put("data/a.npz", b""), **stored, **{f"y_{k}": LABELS[x] for k, x in PARTS.items()}
    )
    return "data"


@arrays
def pixels_in_one_cell():
    usage = ["Training"] * 6 + ["PublicTest"] * 3 + ["PrivateTest"] * 3
    cells = [" ".join(map(str, image.ravel())) for image in IMAGES]
    return forms.table(
        "faces.csv", ["emotion", "pixels", "Usage"], zip(LABELS, cells, usage, strict=True)
    )


@arrays
def a_column_for_each_pixel():
    for name, part in PARTS.items():
        rows = (
            [label, *x.ravel()[::-1] * 1.0]
            for label, x in zip(LABELS[part], IMAGES[part], strict=True)
        )
        forms.table(
            f"data/digits_{name}.csv", ["label", *(f"pixel{n}" for n in range(16, 0, -1))], rows
        )
    return "data"


def attributes(path="list_attr.txt", start="9\nred round\n", separator="  "):
    """Writes nine photos and a CelebA-style list of their attributes."""
    photos = forms.photos()[:9]
    forms.flat(photos)
    signs = [[(-1, 1)[n % 2], (-1, 1)[n % 3 > 0]] for n in range(9)]
    rows = (separator.join(map(str, [p.name, *x])) for p, x in zip(photos, signs, strict=True))
    return forms.put(path, start + "\n".join(rows))
