"""Declares and validates config sections: frozen dataclasses whose fields are made by `option`."""

import dataclasses
import difflib
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar, cast, dataclass_transform

import pydantic

from classifier.errors import UserError, listing

Key = tuple[str, ...]  # a dotted config key, split at its dots
S = TypeVar("S", bound="Section")


def _as_key(key: Key | str) -> Key:
    return tuple(key.split(".")) if isinstance(key, str) else key


class ConfigError(UserError):
    """Reports a wrong config key. The code that read the key from a file adds the file and line.

    `rival` is another key that conflicts with `key`, or makes it useless. If `key` was inherited
    and `rival` was written later, the loader drops `key` instead of failing. `is_mutual` means that
    the two keys are alternatives, so the loader drops whichever was written earlier.
    """

    def __init__(
        self, key: Key | str, problem: str, rival: Key | str = (), is_mutual: bool = False
    ) -> None:
        self.key = _as_key(key)
        self.problem = problem
        self.rival = _as_key(rival)
        self.is_mutual = is_mutual
        super().__init__(f"{'.'.join(self.key)}: {problem}" if self.key else problem)

    def under(self, *parents: str) -> "ConfigError":
        """Returns a copy of this error with `parents` added in front of its keys."""
        rival = self.rival and (*parents, *self.rival)
        return type(self)((*parents, *self.key), self.problem, rival, self.is_mutual)


class UnknownKeyError(ConfigError):
    """Reports a key that resembles no key of its section, and so may belong in another section."""


def option(default: Any, doc: str, *, free: bool = False) -> Any:
    """Declares a config key. `free` means that the key may change when a run is resumed."""
    return dataclasses.field(default_factory=lambda: default, metadata={"doc": doc, "free": free})


def subsection(kind: "type[Section] | Choice", doc: str = "", *, free: bool = False) -> Any:
    """Declares a nested section, or a `Choice` of sections.

    `doc` defaults to the docstring of `kind`. `free` means that all of the section's keys may
    change when a run is resumed.
    """
    doc = doc or " ".join(str(kind.__doc__).split())
    metadata = {"doc": doc, "free": free, "kind": kind}
    return dataclasses.field(default_factory=lambda: kind.parse(None), metadata=metadata)


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Section:
    """Makes each subclass a frozen dataclass that validates its values whenever it is created."""

    def __init_subclass__(cls, name: str = "") -> None:
        """Turns the subclass into a dataclass.

        A subclass that is an alternative of a `Choice` passes `name`, which becomes its `name` key.
        """
        if name:
            cls.__annotations__ = {"name": Literal[name], **inspect.get_annotations(cls)}
            cls.name = option(name, " ".join(str(cls.__doc__).split()))  # type: ignore[attr-defined]
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)

    def __post_init__(self) -> None:
        for name, field in self.fields().items():
            try:
                object.__setattr__(self, name, _parse_field(field, getattr(self, name)))
            except ConfigError as error:
                raise error.under(name) from None
        self.check()

    def check(self) -> None:
        """Raises `ConfigError` if keys contradict each other.

        Overrides may also normalize values.
        """

    @classmethod
    def fields(cls) -> dict[str, dataclasses.Field[Any]]:
        return {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]

    @classmethod
    def default(cls, key: str) -> Any:
        return default_of(cls.fields()[key])

    def states(self, key: str) -> bool:
        """Tells whether the value of `key` differs from its default."""
        return bool(getattr(self, key) != self.default(key))

    @classmethod
    def parse(cls: type[S], value: Any) -> S:
        """Builds the section from a mapping of its keys. `None` gives the defaults."""
        if isinstance(value, cls):
            return value
        if value is None:
            return cls()
        known = cls.fields()
        if not isinstance(value, Mapping):
            keys = listing(known, 4)
            raise ConfigError(
                (), f"is a section, not {shown(value)}. Write its keys indented below it: {keys}."
            )
        for key in value:
            if key in known:
                continue
            if guess := nearest(str(key), known):
                raise ConfigError((str(key),), f"unknown key. Did you mean {guess}?")
            raise UnknownKeyError(
                (str(key),), f"unknown key. The keys of this section are {listing(known, 20)}."
            )
        return cls(**value)

    def replace(self: S, **changes: Any) -> S:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def to_dict(self) -> dict[str, Any]:
        """Returns the section as plain dicts, lists and scalars, which `parse` accepts."""
        return {name: _to_plain_data(getattr(self, name)) for name in self.fields()}

    def leaves(self, free: bool = False) -> Iterator[tuple[str, Any, bool]]:
        """Yields each key's dotted name, its value, and whether it may change on a resume."""
        for name, field in self.fields().items():
            yield from _leaves(name, getattr(self, name), free or field.metadata["free"])


def _leaves(name: str, value: Any, free: bool) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(value, Section):
        for key, item, is_free in value.leaves(free):
            yield f"{name}.{key}", item, is_free
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(f"{name}.{key}", item, free)
    else:
        yield name, _to_plain_data(value), free


@dataclasses.dataclass(frozen=True)
class Choice:
    """Selects one of several section classes by the `name` key. `adam` means `{name: adam}`."""

    kinds: Mapping[str, type[Section]]
    default: str

    @classmethod
    def of(cls, *kinds: type[Section], default: str) -> "Choice":
        return cls({kind.default("name"): kind for kind in kinds}, default)

    def parse(self, value: Any) -> Any:
        if isinstance(value, tuple(self.kinds.values())):
            return value
        values = dict(value) if isinstance(value, Mapping) else {"name": value}
        name = values["name"] = values.get("name") or self.default
        if re.fullmatch(r"[\d.]+(e-?\d+)?", str(name)) and "constant" in self.kinds:
            raise ConfigError(
                (),
                "is a section, not a number. To set the learning rate, write "
                f"{{initial_lr: {name}}}.",
            )
        if not isinstance(name, str) or name not in self.kinds:
            raise ConfigError("name", unknown_value_message(name, self.kinds))
        for key in values:
            owners = [other for other, kind in self.kinds.items() if key in kind.fields()]
            if owners and name not in owners:
                raise ConfigError(
                    (key,),
                    f"{name} has no such option. Remove it, or set name to {' or '.join(owners)}.",
                )
        return self.kinds[name].parse(values)


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known name that `word` is probably a typo of, or None if no name is close."""
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower()[:100], by_lower, n=1, cutoff=0.7)
    return by_lower[close[0]] if close else None


def unknown_value_message(value: Any, known: Iterable[str]) -> str:
    """Returns the message for a value that is not in `known`, with a suggested fix."""
    guess = nearest(str(value), known)
    fix = f"Did you mean {guess}?" if guess else f"Use one of {listing(known, 20)}."
    return f"{shown(value)} is not known. {fix}"


def shown(value: Any) -> str:
    """Formats a config value for an error message, in at most 60 characters."""
    if isinstance(value, Mapping):
        return "a section"
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def default_of(field: dataclasses.Field[Any]) -> Any:
    return cast(Callable[[], Any], field.default_factory)()


@functools.cache
def adapter(field: dataclasses.Field[Any]) -> pydantic.TypeAdapter[Any]:
    """Returns the pydantic validator for the type of `field`."""
    return pydantic.TypeAdapter(cast(Any, field.type))


def _parse_field(field: dataclasses.Field[Any], value: Any) -> Any:
    if "kind" in field.metadata:
        return field.metadata["kind"].parse(value)
    if value is default_of(field):
        return value
    return validated(adapter(field), value)


def validated(kind: pydantic.TypeAdapter[Any], value: Any) -> Any:
    """Converts `value` to the type that `kind` validates, or raises a readable `ConfigError`."""
    try:
        return kind.validate_python(value)
    except pydantic.ValidationError as error:
        # A union gives one error for each member type. The most deeply nested error comes from
        # the type that the user most likely meant.
        cause = max(error.errors(), key=lambda detail: len(detail["loc"]))
    if cause["type"] == "literal_error":
        known = cause["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        raise ConfigError((), unknown_value_message(cause["input"], known))
    if value is None:
        raise ConfigError(
            (), "has no value. Give it a value, or remove the key to use its default."
        )
    if cause["type"] == "value_error":
        requirement = str(cause["ctx"]["error"])
    else:
        requirement = _REQUIREMENT_BY_TYPE.get(cause["type"].split("_")[0]) or cause[
            "msg"
        ].removeprefix("Input ")
    raise ConfigError((), f"{requirement}, not {shown(cause['input'])}.")


_REQUIREMENT_BY_TYPE = {
    "int": "should be a whole number",
    "float": "should be a number, such as 0.01 or 1e-2",
    "bool": "should be true or false",
    "string": "should be text",
    "tuple": "should be a list, such as [1, 2]",
    "dict": "should be a section of `key: value` lines",
}


def _to_plain_data(value: Any) -> Any:
    if isinstance(value, Section):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_data(item) for item in value]
    return value
