"""Merging a config over its base, and remembering where each key came from."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from classifier.config.augmenter import AUGMENTERS
from classifier.config.methods import CubicRate, SteppedRate
from classifier.config.model import USUAL_MODEL
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES
from classifier.config.section import Key

_COMPONENTS = {
    ("model", "optimizer"): OPTIMIZERS,
    ("model", "learning_rate"): SCHEDULES,
    ("train_dataset", "augmenter"): AUGMENTERS,
}


@dataclasses.dataclass
class Layer:
    """Holds the keys of one file or of the command line, and where each was written."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    places: dict[Key, str] = dataclasses.field(default_factory=dict)
    blanks: set[Key] = dataclasses.field(default_factory=set)
    ages: dict[Key, int] = dataclasses.field(default_factory=dict)  # layers since it was written

    def over(self, base: "Layer") -> "Layer":
        ages = {key: base.ages.get(key, 0) + 1 for key in keys_in(base.values)}
        ages |= {key: self.ages.get(key, 0) for key in keys_in(self.values)}
        values = self._merge(base.values, self.values, ())
        return Layer(values, base.places | self.places, ages=ages)

    def drop_earlier(self, key: Key, rival: Key, is_mutual: bool) -> bool:
        """Of two keys that contradict each other, an inherited one gives way to a later one."""
        for loser, winner in [(key, rival), (rival, key)][: 1 + is_mutual]:
            if loser in keys_in(self.values) and self.ages.get(loser, 0) > self.ages.get(
                winner, 99
            ):
                del functools.reduce(dict.__getitem__, loser[:-1], self.values)[loser[-1]]
                return True
        return False

    def place_of(self, key: Key) -> str | None:
        """Where the key was written; for one that wasn't, where its section was."""
        parents = (key[:length] for length in range(len(key), 0, -1))
        return next((self.places[parent] for parent in parents if parent in self.places), None)

    def _merge(self, old: Any, new: Any, key: Key) -> Any:
        if key in self.blanks and (isinstance(old, dict) or key in _COMPONENTS):
            return old  # a section whose lines are all commented out changes nothing
        if key in _COMPONENTS:
            new = as_component(new, key)
            old_name = (old or {}).get("name") or _COMPONENTS[key].default
            if new.get("name", old_name) != old_name:
                old = {}
        if not isinstance(new, dict):
            return new
        if key[:3] == ("train", "pruning", "rate") and isinstance(old, dict):
            # A schedule's keys change it. Another schedule, or layers' names, replace it.
            is_amended = new.keys() <= {*SteppedRate.fields(), *CubicRate.fields()}
            name = new.get("name", old.get("name") if is_amended else None)
            old = old if name == old.get("name") else {}
        if key == ("decision", "recall") and isinstance(old, dict):
            # A class has one target, so a new one replaces the old one that it was part of.
            named = {name for classes in new for name in str(classes).split("|")}
            old = {k: x for k, x in old.items() if named.isdisjoint(str(k).split("|"))}
        merged = dict(old) if isinstance(old, dict) else {}
        if key == ("model",):
            old_name = merged.get("name") or (None if merged.get("pretrained") else USUAL_MODEL)
            if new.get("name", old_name) != old_name:
                merged.pop("model_params", None)
        for name, value in new.items():
            merged[name] = self._merge(merged.get(name), value, (*key, name))
        return merged


def keys_in(values: dict[str, Any], above: Key = ()) -> Iterator[Key]:
    for name, value in values.items():
        yield (*above, name)
        if isinstance(value, dict):
            yield from keys_in(value, (*above, name))


def as_component(value: Any, key: Key) -> dict[str, Any]:
    """`adam` is short for `{name: adam}`; an augmenter of `None` or `off` is `none`."""
    section = dict(value) if isinstance(value, dict) else {"name": value}
    if key[-1] == "augmenter" and section.get("name", "") in (None, "off", "false", "no"):
        section["name"] = "none"
    return section


def set_key(values: dict[str, Any], key: Key, value: Any) -> None:
    """Sets a dotted key. A section is added to what is there, and anything else replaces it."""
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
