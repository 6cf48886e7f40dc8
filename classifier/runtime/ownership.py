"""Tells whether a file may be replaced. This package replaces only the files that it wrote."""

from collections.abc import Callable

from classifier.errors import UserError
from classifier.runtime.files import files_at

Signature = Callable[[bytes], bool]  # tells from a file's contents whether this package wrote it


def starts_with(prefix: str) -> Signature:
    """Returns a signature that matches the files whose contents begin with `prefix`."""
    return lambda contents: contents.startswith(prefix.encode())


def is_replaceable(path: str, signature: Signature) -> bool:
    """Tells whether the path is free, or holds a file with that signature."""
    files = files_at(path)
    if not files.is_taken(path):
        return True
    is_file = files.exists(path) and not files.is_folder(path)  # A broken link is no file.
    return is_file and signature(files.read(path))


def require_replaceable(path: str, signature: Signature, flag: str) -> None:
    """Raises an error if the path holds a file that this package did not write.

    `flag` is the argument that the message tells the user to change.
    """
    if not is_replaceable(path, signature):
        raise UserError(
            f"{path}: was not written by classifier, so it is left alone. Move it, or choose "
            f"another {flag}."
        )


def require_folder(path: str, flag: str) -> None:
    """Raises an error unless the path is free, or is a folder."""
    files = files_at(path)
    if files.is_taken(path) and not files.is_folder(path):
        raise UserError(f"{flag}: {path} is a file. Name a folder.")
