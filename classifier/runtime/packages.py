"""Says what to install, where `deploy/` installed only the packages for using an export."""

import functools
import importlib.util

from classifier.errors import UserError

# These modules' packages can be added singly.
_ENOUGH_ALONE = {
    "ai_edge_litert": "ai-edge-litert",
    **{name: name for name in ("imagecodecs", "openpyxl", "pyarrow")},
}


@functools.cache
def has_tensorflow() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def is_left_out(error: BaseException) -> bool:
    """Tells whether the error is the import of a package that only the full installation has."""
    return isinstance(error, ModuleNotFoundError) and not has_tensorflow()


def advice(package: str | None) -> str:
    """Returns the end of a sentence that says how to get a package which was left out."""
    module = (package or "").partition(".")[0]
    if module in _ENOUGH_ALONE:
        return f"needs a package that is not installed. Run `pip install {_ENOUGH_ALONE[module]}`"
    return (
        f"needs {'TensorFlow, which comes with ' if module == 'tensorflow' else ''}the full "
        "installation. Run `pip install -c constraints.txt .` in the project's folder"
    )


def reason_of(error: Exception) -> str:
    """Returns why an image could not be read, as the end of a sentence about that image."""
    if is_left_out(error):
        return advice(getattr(error, "name", None))
    return str(getattr(error, "strerror", None) or error) or type(error).__name__


def require_tensorflow() -> None:
    if not has_tensorflow():
        raise UserError(f"this {advice('tensorflow')}.")
