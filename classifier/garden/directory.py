"""A `model_dir` that Garden has written to. Its files stay as they are, but for `params.yaml`."""

import re

from classifier.runtime.files import Files

PARAMS = "params.garden.yaml"


def checkpoints_in(files: Files, folder: str) -> list[str]:
    """Their prefixes, newest first."""
    matches = (re.fullmatch(r"(model\.ckpt-(\d+))\.index", name) for name in files.names(folder))
    found = sorted((int(match[2]), match[1]) for match in matches if match)
    return [f"{folder}/{name}" for _, name in reversed(found)]


def params_in(files: Files, folder: str) -> str | None:
    for path in (f"{folder}/{PARAMS}", f"{folder}/params.yaml"):
        if files.exists(path) and re.search(rb"(?m)^model_name:", files.read(path)):
            return path
    return None


def is_model_dir(files: Files, folder: str) -> bool:
    return bool(checkpoints_in(files, folder) or params_in(files, folder))


def keep_params(files: Files, folder: str) -> None:
    """Before ours takes its name."""
    if params_in(files, folder) == (path := f"{folder}/params.yaml"):
        files.write(f"{folder}/{PARAMS}", files.read(path))
