"""Implements the parts of TensorFlow Serving's REST API that describe a model."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from fastapi import HTTPException

_DTYPES_BY_NUMPY_KIND = {"O": "DT_STRING", "b": "DT_BOOL", "f": "DT_FLOAT"}
_INPUTS = {
    "serving_default": ("image_bytes", "DT_STRING", [-1]),
    "serve_pixels": ("images", "DT_UINT8", [-1] * 4),
}


def version_of(model_path: str) -> int:
    """Returns the folder's name if it is a number, as TensorFlow Serving does, or else 1."""
    name = os.path.basename(model_path.rstrip("/"))
    return int(name) if name.isascii() and name.isdigit() else 1


def model_name(path: str, version: int) -> str:
    """Returns NAME from `NAME` or `NAME/versions/N`. Raises a 404 for any other path or version."""
    name, *rest = path.split("/")
    if not name or rest not in ([], ["versions", str(version)]):
        raise HTTPException(
            404, f"there is no model at {path[:100]}. The only version served is {version}."
        )
    return name


def status(version: int) -> dict[str, Any]:
    """Returns the body of a model status response."""
    ok = {"error_code": "OK", "error_message": ""}
    return {"model_version_status": [{"version": str(version), "state": "AVAILABLE", "status": ok}]}


def metadata(name: str, version: int, outputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns the body of a model metadata response.

    `outputs` are the model's outputs for any batch. Only their types and shapes are used.
    """
    output_infos = {
        key: _tensor_info(key, _dtype_name(values), [-1, *values.shape[1:]])
        for key, values in outputs.items()
    }
    signatures = {
        signature: {
            "inputs": {key: _tensor_info(key, dtype, shape)},
            "outputs": output_infos,
            "method_name": "tensorflow/serving/predict",
        }
        for signature, (key, dtype, shape) in _INPUTS.items()
    }
    return {
        "model_spec": {"name": name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _dtype_name(values: np.ndarray) -> str:
    return _DTYPES_BY_NUMPY_KIND.get(values.dtype.kind) or f"DT_{values.dtype.name.upper()}"


def _tensor_info(name: str, dtype: str, shape: list[int]) -> dict[str, Any]:
    sizes = [{"size": str(size), "name": ""} for size in shape]
    return {
        "dtype": dtype,
        "tensor_shape": {"dim": sizes, "unknown_rank": False},
        "name": f"{name}:0",
    }
