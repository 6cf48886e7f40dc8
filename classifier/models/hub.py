"""Reads a model in Hugging Face's layout from a folder or the hub: only JSON and safetensors."""

import contextlib
import glob
import hashlib
import json
import logging
import os
import re
from typing import Any

from classifier.errors import RunError, UserError
from classifier.runtime.files import files_at, is_remote

_NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16", "I64": "<i8"}


def is_hub_name(name: str) -> bool:
    """Tells whether the name is a hub model, `owner/model` or `owner/model@revision`.

    A name that looks like a mistyped local path, such as `runs/x`, is not looked up on the hub.
    """
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", name) or os.path.exists(name):
        return False
    owner = glob.escape(name.partition("/")[0])
    holds_runs = any(glob.glob(f"{owner}/{path}") for path in ("run.json", "*/run.json", "*.index"))
    return not (holds_runs or owner == "runs" or os.path.exists(f"{name}.index"))


def is_model_folder(path: str) -> bool:
    return files_at(path).exists(f"{path}/config.json")


class Repository:
    """Reads a published model's files, from a folder or the hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sha256 = ""  # the hash of the weights file, set by `tensors`
        self._commit: str | None = None
        self._tensors: dict[str, Any] | None = None

    def settings(self, file: str = "config.json") -> dict[str, Any]:
        """Returns the contents of one of the model's JSON files, or {} if there is no such file."""
        try:
            return dict(json.loads(self.read(file) or b"{}"))
        except (ValueError, TypeError) as error:
            if isinstance(error, UserError):
                raise
            raise UserError(f"{self.name}: {file} is damaged. Download it again.") from None

    def licence(self) -> str | None:
        """Returns the licence named in the model card's front matter, or None if it is unknown."""
        with contextlib.suppress(UserError, RunError):
            match = re.search(rb"^license: *(\S+)", self.read("README.md") or b"", re.MULTILINE)
            return match[1].decode(errors="replace") if match else None
        return None

    def is_downloaded(self) -> bool:
        """Tells whether the weights can be read without downloading them."""
        import huggingface_hub

        if not is_hub_name(self.name):
            return True
        repository, _, revision = self.name.partition("@")
        path = huggingface_hub.try_to_load_from_cache(
            repository, "model.safetensors", revision=revision or None
        )
        return isinstance(path, str)

    def download(self) -> None:
        """Downloads the config and the weights into Hugging Face's cache."""
        for file in ("config.json", "model.safetensors"):
            self._download(file)

    def tensors(self) -> dict[str, Any]:
        """Returns the weights as NumPy arrays, by their published names."""
        if self._tensors is None:
            self._tensors = self._read_tensors()
        return dict(self._tensors)

    def _read_tensors(self) -> dict[str, Any]:
        import ml_dtypes  # noqa: F401 (this registers bfloat16 with NumPy)
        import numpy as np
        import safetensors

        data = self.read("model.safetensors")
        if data is None:
            raise UserError(
                f"{self.name}: has no model.safetensors. Other formats are not read, since a "
                "pickle can run code. Convert the weights to safetensors, or choose another model."
            )
        try:
            tensors = {
                name: np.frombuffer(tensor["data"], _NUMPY_DTYPES[tensor["dtype"]]).reshape(
                    tensor["shape"]
                )
                for name, tensor in safetensors.deserialize(data)
            }
        except (safetensors.SafetensorError, KeyError):
            raise UserError(
                f"{self.name}: model.safetensors is cut off, damaged or quantized. Download it "
                "again."
            ) from None
        self.sha256 = hashlib.sha256(data).hexdigest()
        return tensors

    def read(self, file: str) -> bytes | None:
        """Returns the contents of one of the model's files, or None if there is no such file."""
        is_folder = is_remote(self.name) or os.path.isdir(self.name)
        path = f"{self.name}/{file}" if is_folder else self._download(file)
        return files_at(path).read(path) if path and files_at(path).exists(path) else None

    def _download(self, file: str) -> str | None:
        """Returns the file's path in the cache, downloading it if needed.

        None means no such file.
        """
        import huggingface_hub
        from huggingface_hub import errors

        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        repository, _, requested_revision = self.name.partition("@")
        revision = self._commit or requested_revision or None
        try:
            path = str(huggingface_hub.hf_hub_download(repository, file, revision=revision))
        except errors.LocalEntryNotFoundError as error:
            cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
            if cached is not None:  # The cache records that the hub has no such file.
                return None
            raise self._explain_failure(error.__cause__ or error, file) from None
        except errors.EntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise UserError(
                f"{self.name}: is neither a folder nor a valid hub name. Give a folder, or a name "
                "such as owner/model."
            ) from None
        except Exception as error:  # Each release of the client raises different types.
            raise self._explain_failure(error, file, was_downloading=True) from None
        # The model's other files must come from the same commit.
        self._commit = os.path.basename(os.path.dirname(path))
        return path

    def _explain_failure(
        self, error: BaseException, file: str, was_downloading: bool = False
    ) -> Exception:
        """Converts a failure of the hub's client into an error that gives the cause and the fix."""
        from huggingface_hub import errors

        repository, _, revision = self.name.partition("@")
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return UserError(
                f"{self.name}: is gated. Accept its terms at huggingface.co/{repository}, and set "
                "HF_TOKEN to a token of that account."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return UserError(f"{repository}: has no revision {revision}. Check what follows the @.")
        if status in (401, 403, 404):
            return UserError(
                f"{self.name}: is not a local folder, and the hub has no such model (status "
                f"{status}). Check the name. A private model also needs HF_TOKEN."
            )
        if status:
            return RunError(
                f"{self.name}: the hub is not available (status {status}). Try again later."
            )
        if was_downloading:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0][:200]
            return RunError(
                f"{self.name}: the download of {file} was interrupted ({reason}). Run the same "
                "command again."
            )
        return UserError(
            f"{self.name}: {file} is not in the cache, and the hub cannot be reached. Run "
            "`classifier check` with this config on a machine that has a network and shares "
            "HF_HOME, or give the path of a folder that holds the model."
        )
