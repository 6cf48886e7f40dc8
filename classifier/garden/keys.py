"""Edits a config by dotted key while Model Garden's keys are being translated."""

import copy
import logging
from typing import Any

import pydantic

from classifier.config.files import yaml_text
from classifier.config.files.layers import Layer, set_key
from classifier.config.section import ConfigError, validated

log = logging.getLogger(__name__)
DEFAULTS = "--model_type"  # the place that is recorded for a key from Model Garden's defaults


class Keys:
    """Edits a copy of a config layer by dotted key.

    `uses_garden_defaults` means that the keys which the config leaves unset follow Model Garden's
    defaults and behaviour.
    """

    def __init__(self, layer: Layer, uses_garden_defaults: bool) -> None:
        self.layer = Layer(
            copy.deepcopy(layer.values), dict(layer.places), layer.blanks, layer.ages
        )
        self.uses_garden_defaults = uses_garden_defaults
        self.unused: dict[str, list[str]] = {}  # the dropped keys, by the reason for dropping

    def get(self, dotted: str, kind: Any = Any, default: Any = None) -> Any:
        """Returns a key's value, validated as the type `kind`, or `default` if it is unset."""
        section, name = self._locate(dotted)
        if section.get(name) is None:
            return default
        try:
            return validated(pydantic.TypeAdapter(kind), yaml_text.as_text(section[name]))
        except ConfigError as error:
            raise error.under(*dotted.split(".")) from None

    def pop(self, dotted: str, kind: Any = Any, default: Any = None) -> Any:
        """Removes a key, and returns its value as `get` does."""
        value = self.get(dotted, kind, default)
        section, name = self._locate(dotted)
        section.pop(name, None)
        return value

    def names(self, dotted: str) -> list[str]:
        """Returns the names of the keys in a section, or an empty list if it is not a section."""
        section, name = self._locate(dotted)
        return list(section[name]) if isinstance(section.get(name), dict) else []

    def is_stated(self, dotted: str) -> bool:
        """Tells whether the key has a non-null value that is not from Model Garden's defaults."""
        place = self.layer.places.get(tuple(dotted.split(".")))
        return place != DEFAULTS and self.get(dotted) is not None

    def put(self, dotted: str, value: Any, source: str | None = None) -> None:
        """Sets a key. An error in the value is reported at the place of the key `source`."""
        key = tuple(dotted.split("."))
        set_key(self.layer.values, key, value)
        place = self.layer.places.get(tuple(source.split("."))) if source else None
        if place:
            self.layer.places[key] = place

    def set_default(self, dotted: str, value: Any) -> None:
        """Sets a key only if it is unset."""
        if self.get(dotted) is None and value is not None:
            self.put(dotted, value)

    def rename(self, old: str, new: str, kind: Any = Any) -> None:
        """Moves the value of the key `old`, if there is one, to the key `new`."""
        if (value := self.pop(old, kind)) is not None:
            self.put(new, value, old)

    def drop(self, dotted: str, reason: str, default: Any = None) -> None:
        """Removes an unused key, and queues a warning if the user changed it from `default`."""
        is_stated = self.is_stated(dotted)
        value = yaml_text.typed(yaml_text.Unquoted(self.pop(dotted)))
        if is_stated and value != default:
            self.unused.setdefault(reason, []).append(dotted)

    def warn_about_unused(self) -> None:
        """Logs the warnings that `drop` queued, with one line for each reason."""
        for reason, names in self.unused.items():
            log.warning(f"{', '.join(names)}: not used: {reason}.")

    def _locate(self, dotted: str) -> tuple[dict[str, Any], str]:
        """Returns the dict that holds a key (empty if there is none), and the key's last name."""
        *parents, name = dotted.split(".")
        section: Any = self.layer.values
        for parent in parents:
            section = section.get(parent) if isinstance(section, dict) else None
        return section if isinstance(section, dict) else {}, name
