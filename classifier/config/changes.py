"""Finds the differences between two configs that make them different experiments."""

import json

from classifier.config.experiment import ExperimentConfig


def experiment_changes(old: ExperimentConfig, new: ExperimentConfig) -> list[str]:
    """Returns a line for each changed key that may not change when a run is resumed.

    `train.epochs` may grow, unless a schedule or a later stage depends on when training ends.
    """
    before, after = fixed_values(old), fixed_values(new)
    is_longer = (new.train.epochs or 0) > (old.train.epochs or 0)
    depends_on_epochs = (
        new.model.learning_rate.depends_on_epochs
        or new.train.pruning.is_scheduled
        or new.self_trains
    )
    if is_longer and not depends_on_epochs:
        del before["train.epochs"], after["train.epochs"]
    lines = []
    for line in differences(before, after):
        if is_longer and line.startswith("train.epochs:"):
            line += " (the schedule depends on it)"
        lines.append(line)
    return lines


def fixed_values(config: ExperimentConfig) -> dict[str, object]:
    """Returns the values that may not change when a run is resumed, by dotted key."""
    return {key: value for key, value, free in config.leaves() if not free}


def differences(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Returns a line `key: old -> new` for each key that was changed, added or removed."""

    def format_value(values: dict[str, object], key: str) -> str:
        return (
            json.dumps(values[key], default=str, ensure_ascii=False) if key in values else "unset"
        )

    return [
        f"{key}: {format_value(before, key)} -> {format_value(after, key)}"
        for key in before | after
        if before.get(key) != after.get(key) or (key in before) != (key in after)
    ]
