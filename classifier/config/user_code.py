"""Imports users' own models and callbacks, which a config names as `package.module:name`."""

import functools
import importlib
import os
import sys
from typing import Any

from classifier.errors import UserError

_added_folders: list[str] = []


def add_import_folder(folder: str, *, is_last_resort: bool = False) -> None:
    """Adds `folder` to `sys.path`, so that a user's modules can be imported from it.

    The folder comes after the caller's own entries, but before the folders that earlier calls
    added. With `is_last_resort`, it comes after those folders too.
    """
    if folder in sys.path and (is_last_resort or folder not in _added_folders):
        return
    earlier = [path for path in _added_folders if path != folder and path in sys.path]
    order = [*earlier, folder] if is_last_resort else [folder, *earlier]
    sys.path[:] = [*(path for path in sys.path if path not in order), *order]
    _added_folders[:] = order
    if not is_last_resort:
        _unload_shadowed_modules(folder, earlier)
    importlib.invalidate_caches()


def _unload_shadowed_modules(folder: str, earlier_folders: list[str]) -> None:
    """Unloads each module from `earlier_folders` that has the same name as a module in `folder`.

    Two configs may each have their own `nets.py`, and the later config must not get the module
    that was imported for the earlier one.
    """
    for name in list(sys.modules):
        if "." in name or import_root_of(name) not in earlier_folders:
            continue
        path = os.path.join(folder, name)
        if os.path.exists(path) or os.path.exists(f"{path}.py"):
            for loaded_name in list(sys.modules):
                if loaded_name.partition(".")[0] == name:
                    del sys.modules[loaded_name]


def import_root_of(path: str) -> str | None:
    """Returns the folder that the top-level module of an import path was imported from.

    Returns None if that module is not imported, or has no file.
    """
    top_level_name = path.partition(":")[0].partition(".")[0]
    attributes = getattr(sys.modules.get(top_level_name), "__dict__", {})
    location = next(iter(attributes.get("__path__", [])), attributes.get("__file__"))
    return os.path.dirname(os.path.abspath(location)) if isinstance(location, str) else None


def name_of_function(value: Any) -> Any:
    """Returns a function's or a class's `package.module:name`, and any other value as it is."""
    if not callable(value):
        return value
    module, name = getattr(value, "__module__", ""), getattr(value, "__qualname__", "")
    try:
        found = functools.reduce(getattr, name.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        found = None
    if found is not value:
        raise ValueError(
            "should be a function that builds a model, and is defined at the top level of a "
            "module, so that a later job can import it. Pass its arguments in model.model_params"
        )
    return f"{module}:{name}"


def import_named(path: str, key: str) -> Any:
    """Imports the function or class `package.module:name`.

    Errors name the config key `key`. The working directory is searched too, as a last resort.
    """
    module_name, _, attribute = path.partition(":")
    add_import_folder(os.getcwd(), is_last_resort=True)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key}: cannot import {path}: {error}. Install it, or put it beside the config or in "
            "the working directory."
        ) from None
    try:
        imported = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        imported = None
    if not callable(imported) and module_name == "__main__":
        raise UserError(
            f"{key}: {attribute} was defined in a script or a notebook, and only that program can "
            "build it. Run this there, or name the run's export/ folder."
        )
    if not callable(imported):
        raise UserError(
            f"{key}: {module_name} has no function or class {attribute}. Check the name after the "
            "colon."
        )
    return imported
