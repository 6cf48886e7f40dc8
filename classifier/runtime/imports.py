"""Users' own code, named as `package.module:name`."""

import functools
import importlib
import os
import sys
from typing import Any

from classifier.errors import UserError


def search_also(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def import_named(path: str, key: str) -> Any:
    """Looks in the working directory too, as `python script.py` would."""
    module_name, _, attribute = path.partition(":")
    search_also(os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key}: cannot import {path}: {error}. Install it, or put it beside the config or in "
            "the working directory."
        ) from None
    try:
        found = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        found = None
    if not callable(found):
        raise UserError(f"{key}: {module_name} has no function or class {attribute}.")
    return found


def root_of(path: str) -> str | None:
    """The folder from which the module of an import path was imported."""
    module = sys.modules.get(path.partition(":")[0].partition(".")[0])
    location = next(iter(getattr(module, "__path__", [])), getattr(module, "__file__", None))
    return os.path.dirname(os.path.abspath(location)) if location else None
