"""A model in Hugging Face's layout, in a folder or on the hub. Only JSON and safetensors."""

import hashlib
import json
import logging
import os
import re
from typing import Any

import numpy as np
import safetensors
import tensorflow as tf

from classifier.errors import UserError
from classifier.runtime.files import files_at, is_remote

_TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": tf.bfloat16.as_numpy_dtype,
    "I64": "<i8",
}


def is_hub_name(name: str) -> bool:
    """`owner/model`, perhaps with `@revision`. A mistyped `runs/x` is no reason to ask the hub."""
    is_shaped = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name) is not None
    return is_shaped and not os.path.exists(name.partition("/")[0])


def is_model_folder(path: str) -> bool:
    return files_at(path).exists(f"{path}/config.json")


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name

    def settings(self, file: str = "config.json") -> dict[str, Any]:
        """Empty if there is no such file."""
        try:
            return dict(json.loads(self._read(file) or b"{}"))
        except (ValueError, TypeError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{self.name}: {file} is damaged. Download it again.") from None

    def tensors(self) -> tuple[dict[str, np.ndarray], str]:
        """And the SHA-256 of their file."""
        data = self._read("model.safetensors")
        if data is None:
            raise UserError(
                f"{self.name}: has no model.safetensors. Other formats are not read, since a "
                "pickle can run code. Convert it, or choose another model."
            )
        try:
            tensors = {
                name: np.frombuffer(t["data"], _TYPES[t["dtype"]]).reshape(t["shape"])
                for name, t in safetensors.deserialize(data)
            }
        except (safetensors.SafetensorError, KeyError):
            raise UserError(
                f"{self.name}: model.safetensors is cut off, damaged or quantized. Download it "
                "again."
            ) from None
        return tensors, hashlib.sha256(data).hexdigest()

    def _read(self, file: str) -> bytes | None:
        is_folder = is_remote(self.name) or os.path.isdir(self.name)
        path = f"{self.name}/{file}" if is_folder else self._download(file)
        return files_at(path).read(path) if path and files_at(path).exists(path) else None

    def _download(self, file: str) -> str | None:
        import huggingface_hub
        from huggingface_hub import errors

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        repository, _, revision = self.name.partition("@")
        try:
            return str(huggingface_hub.hf_hub_download(repository, file, revision=revision or None))
        except errors.LocalEntryNotFoundError as error:
            if not isinstance(error.__cause__, errors.HfHubHTTPError):
                raise UserError(
                    f"{self.name}: is not in the cache, and the hub cannot be reached. Run "
                    "`classifier check` with this config on a machine that has a network and "
                    "shares HF_HOME, or name a folder."
                ) from None
            refusal = error.__cause__
        except errors.EntryNotFoundError:
            return None
        except errors.HfHubHTTPError as error:
            refusal = error
        except errors.HFValidationError:
            raise UserError(f"{self.name}: is no folder, and no name of a model.") from None
        raise UserError(
            f"{self.name}: is no folder here, and the hub gives no such model (status "
            f"{refusal.response.status_code}). Check the name; a private model needs HF_TOKEN."
        )
