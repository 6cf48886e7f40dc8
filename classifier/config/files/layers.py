"""Merges a config over its base, and records where each key was written."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from classifier.config.augmenter import AUGMENTERS
from classifier.config.methods import CubicRate, SteppedRate
from classifier.config.model import DEFAULT_MODEL
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES
from classifier.config.section import Key

# The `name` key of these sections decides which other keys they have.
_COMPONENTS = {
    ("model", "optimizer"): OPTIMIZERS,
    ("model", "learning_rate"): SCHEDULES,
    ("train_dataset", "augmenter"): AUGMENTERS,
}
_AGE_OF_UNWRITTEN_KEY = 99  # older than any layer, so that a default never displaces a written key


@dataclasses.dataclass
class Layer:
    """Holds the keys of one file or of the command line, and where each key was written.

    `places` gives each key's `file:line` or flag. `blanks` lists the keys that have nothing after
    their colon. `ages` counts the layers that were merged on top since each key was written.
    """

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    places: dict[Key, str] = dataclasses.field(default_factory=dict)
    blanks: set[Key] = dataclasses.field(default_factory=set)
    ages: dict[Key, int] = dataclasses.field(default_factory=dict)

    def over(self, base: "Layer") -> "Layer":
        """Returns the result of merging this layer on top of `base`."""
        ages = {key: base.ages.get(key, 0) + 1 for key in keys_in(base.values)}
        ages |= {key: self.ages.get(key, 0) for key in keys_in(self.values)}
        values = self._merge(base.values, self.values, ())
        return Layer(values, base.places | self.places, ages=ages)

    def drop_earlier(self, key: Key, rival: Key, is_mutual: bool) -> bool:
        """Resolves a conflict by deleting the inherited key, and tells whether a key was deleted.

        `key` is deleted if it was written in an earlier layer than `rival`. With `is_mutual`,
        `rival` is deleted if it is the earlier of the two.
        """
        candidates = [(key, rival), (rival, key)] if is_mutual else [(key, rival)]
        for loser, winner in candidates:
            is_earlier = self.ages.get(loser, 0) > self.ages.get(winner, _AGE_OF_UNWRITTEN_KEY)
            if is_earlier and loser in keys_in(self.values):
                section = functools.reduce(dict.__getitem__, loser[:-1], self.values)
                del section[loser[-1]]
                return True
        return False

    def place_of(self, key: Key) -> str | None:
        """Returns where `key` was written, or else where its nearest enclosing section was."""
        parents = (key[:length] for length in range(len(key), 0, -1))
        return next((self.places[parent] for parent in parents if parent in self.places), None)

    def _merge(self, old: Any, new: Any, key: Key) -> Any:
        """Returns the value of `key` after this layer's value `new` is merged over `old`."""
        if key in self.blanks and (isinstance(old, dict) or key in _COMPONENTS):
            return old  # A section whose lines are all commented out changes nothing.
        if key in _COMPONENTS:
            new = as_component(new, key)
            old_name = (old or {}).get("name") or _COMPONENTS[key].default
            if new.get("name", old_name) != old_name:
                old = {}
        if not isinstance(new, dict):
            return new
        if key[:3] == ("train", "pruning", "rate") and isinstance(old, dict):
            # Keys of the inherited schedule amend that schedule. A different schedule, or rates by
            # layer name, replace it.
            is_amended = new.keys() <= {*SteppedRate.fields(), *CubicRate.fields()}
            name = new.get("name", old.get("name") if is_amended else None)
            old = old if name == old.get("name") else {}
        if key == ("decision", "recall") and isinstance(old, dict):
            # A class has only one recall target, so a new target replaces any inherited target
            # that includes the class.
            new_classes = {name for classes in new for name in str(classes).split("|")}
            old = {
                classes_key: target
                for classes_key, target in old.items()
                if new_classes.isdisjoint(str(classes_key).split("|"))
            }
        merged = dict(old) if isinstance(old, dict) else {}
        if key == ("model",):
            old_name = merged.get("name") or (None if merged.get("pretrained") else DEFAULT_MODEL)
            if new.get("name", old_name) != old_name:
                merged.pop("model_params", None)
        for name, value in new.items():
            merged[name] = self._merge(merged.get(name), value, (*key, name))
        return merged


def keys_in(values: dict[str, Any], above: Key = ()) -> Iterator[Key]:
    """Yields the full key of every section and value in the nested dict `values`."""
    for name, value in values.items():
        yield (*above, name)
        if isinstance(value, dict):
            yield from keys_in(value, (*above, name))


def as_component(value: Any, key: Key) -> dict[str, Any]:
    """Expands the short forms of an optimizer, schedule or augmenter into a dict.

    `adam` becomes `{name: adam}`, and an augmenter of `None` or `off` becomes `{name: none}`.
    """
    section = dict(value) if isinstance(value, dict) else {"name": value}
    if key[-1] == "augmenter" and section.get("name", "") in (None, "off", "false", "no"):
        section["name"] = "none"
    return section


def set_key(values: dict[str, Any], key: Key, value: Any) -> None:
    """Sets `key` in the nested dict `values`. A dict is merged in, and other values replace."""
    for length, name in enumerate(key[:-1], 1):
        if key[:length] in _COMPONENTS and name in values:
            values[name] = as_component(values[name], key[:length])
        if not isinstance(values.get(name), dict):
            values[name] = {}
        values = values[name]
    if isinstance(value, dict) and isinstance(values.get(key[-1]), dict):
        for name, item in value.items():
            set_key(values, (key[-1], name), item)
    else:
        values[key[-1]] = value
