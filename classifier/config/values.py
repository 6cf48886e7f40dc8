"""Defines the types of config values. YAML scalars arrive as text, and these types parse them."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*(\.\w+)*")


def is_import_path(text: str) -> bool:
    """Tells whether `text` has the form `package.module:name`."""
    return _IMPORT_PATH.fullmatch(text) is not None


def is_address(text: str) -> bool:
    """Tells whether `text` has the form `host:port`, with a valid port number."""
    match = re.fullmatch(r"[^\s/]+:(\d{1,5})", text)
    return match is not None and 0 < int(match[1]) < 2**16


def _parse_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE][+-]?\d+", value):
        return float(value)  # This lets an integer key accept 1e4.
    return value


def _parse_path(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError("should be a path")
    return os.path.expanduser(value.removeprefix("file://"))


def _parse_addresses(value: Any) -> Any:
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return items
    addresses = [str(item).strip() for item in items]
    if not all(is_address(address) for address in addresses):
        raise ValueError("should list addresses such as node1:2222")
    return addresses


def _check_pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"should be a regular expression ({error})") from None
    return text


def _parse_name(value: Any) -> Any:
    """Accepts an integer as a class name."""
    return str(value) if isinstance(value, int) else value


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _length_validator(*lengths: int) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Returns a validator that accepts only a tuple with one of these lengths."""

    def check(items: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(items) not in lengths:
            raise ValueError(f"should list {' or '.join(map(str, lengths))} values")
        return items

    return check


def _refuse_size_as_text(value: Any) -> Any:
    """Refuses a size such as `224x224` or `224,224`, with a message that gives the valid forms."""
    if isinstance(value, str) and re.search(r"\d\s*[x,]\s*\d", value):
        raise ValueError("should be one number, or [height, width]")
    return value


def _collapse_square(sides: tuple[int, ...]) -> int | tuple[int, ...]:
    """Returns one number for a square image, and (height, width) otherwise."""
    return sides[0] if len(set(sides)) == 1 else sides


Numeric = BeforeValidator(_parse_number)
Listed = BeforeValidator(_wrap_in_list)  # accepts a single value as a list of one
Pair = AfterValidator(_length_validator(2))

Index = Annotated[int, Field(ge=0, lt=2**31), Numeric]
Count = Annotated[int, Field(ge=1, lt=2**31), Numeric]
Seed = Annotated[int, Field(ge=0, lt=2**32), Numeric]
Real = Annotated[float, Field(allow_inf_nan=False), Numeric]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), Numeric]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), Numeric]
Fraction = Annotated[float, Field(ge=0, lt=1), Numeric]
Probability = Annotated[float, Field(ge=0, le=1), Numeric]
Share = Annotated[float, Field(gt=0, le=1), Numeric]
Degrees = Annotated[float, Field(ge=0, le=180), Numeric]
Path = Annotated[str, BeforeValidator(_parse_path)]
Addresses = Annotated[tuple[str, ...], BeforeValidator(_parse_addresses)]

Pattern = Annotated[str, Field(min_length=1), AfterValidator(_check_pattern)]
Name = Annotated[str, BeforeValidator(_parse_name)]  # a class name, which may be a number

Names = Annotated[tuple[Name, ...], Listed]
Paths = Annotated[tuple[Path, ...], Listed]
Counts = Annotated[tuple[Count, ...], Listed]
Amounts = Annotated[tuple[NonNegative, ...], Listed]
StepRange = Annotated[tuple[Count, ...], Listed, AfterValidator(_length_validator(2))]
Means = Annotated[tuple[Real, ...], Listed, AfterValidator(_length_validator(1, 3))]
Deviations = Annotated[tuple[Positive, ...], Listed, AfterValidator(_length_validator(1, 3))]

MAX_IMAGE_SIDE = 4096
_Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIDE), Numeric]
# An image size is one number for a square, or (height, width).
ImageSize = Annotated[
    tuple[_Side, ...],
    Listed,
    BeforeValidator(_refuse_size_as_text),
    AfterValidator(_length_validator(1, 2)),
    AfterValidator(_collapse_square),
]
