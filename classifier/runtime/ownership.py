"""Tells whether a file may be replaced. We replace only what we wrote."""

from collections.abc import Callable

from classifier.errors import UserError
from classifier.runtime.files import files_at

Signature = Callable[[bytes], bool]  # recognises the contents of one kind of our files


def starts_with(prefix: str) -> Signature:
    return lambda contents: contents.startswith(prefix.encode())


def is_replaceable(path: str, signature: Signature) -> bool:
    """Tells whether the path is free, or holds a file with that signature."""
    files = files_at(path)
    if not files.is_taken(path):
        return True
    is_file = files.exists(path) and not files.is_folder(path)  # a broken link is neither
    return is_file and signature(files.read(path))


def require_replaceable(path: str, signature: Signature, flag: str) -> None:
    """Refuses a path that holds someone else's file. `flag` is the option that names the place."""
    if not is_replaceable(path, signature):
        raise UserError(
            f"{path}: was not written by classifier, so it is left alone. Move it, or choose "
            f"another {flag}."
        )
