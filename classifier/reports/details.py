"""What a report shows of one checkpoint's predictions. A finished run keeps it, for rebuilding."""

import base64
import io
import json
from typing import Any

import numpy as np
from PIL import Image

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.preprocess import Preprocessing
from classifier.reports import figures
from classifier.runs.directory import RunDirectory

Details = dict[str, Any]
_FILE = "predictions.json"
_MISTAKES = 24
_THUMBNAIL_SIDE = 128


def make_details(
    found: figures.Predictions,
    examples: Examples,
    preprocessing: Preprocessing,
    split: str,
    step: int,
) -> Details:
    wrong, names = np.flatnonzero(~found.is_right), examples.class_names
    worst = wrong[np.argsort(-found.confidence[wrong], kind="stable")[:_MISTAKES]]
    mistakes = [
        {
            "name": examples.names[index],
            "label": names[found.labels[index]],
            "predicted": names[found.predicted[index]],
            "confidence": float(found.confidence[index]),
            "picture": _thumbnail(preprocessing.from_bytes(file).numpy()),
        }
        for index, file in zip(worst, samples.files_of(examples, worst), strict=True)
    ]
    return {
        "split": split,
        "step": step,
        "examples": len(found.labels),
        "is_partial": len(found.labels) < len(examples),
        "accuracy": float(found.is_right.mean()),
        "loss": float(found.losses.mean(dtype=np.float64)),
        **figures.class_means(found),
        "classes": figures.by_class(found, names),
        "confusions": figures.confusions(found),
        "calibration": figures.calibration(found),
        "mistakes": mistakes,
    }


def store_details(run: RunDirectory, details: Details) -> None:
    run.files.write(run / _FILE, json.dumps(details).encode())


def stored_details(run: RunDirectory) -> Details | None:
    try:
        return dict(json.loads(run.files.read(run / _FILE)))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def data_url(image: Image.Image) -> str:
    image.save(png := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def _thumbnail(pixels: np.ndarray) -> str:
    """As the model saw it."""
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).astype(np.uint8))
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    return data_url(image)
