"""Implements `classifier.sweep`."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import Layer
from classifier.errors import UserError
from classifier.loading import as_config, load
from classifier.workflows.sweep.running import run_sweep
from classifier.workflows.sweep.trials import plan_trials

PathLike = str | os.PathLike[str]


def sweep(
    config: PathLike | ExperimentConfig | Mapping[str, Any] | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    folds: int | None = None,
    *,
    model_dir: PathLike | None = None,
    overrides: Iterable[str] = (),
    restart: bool = False,
) -> list[dict[str, Any]]:
    """Trains each combination of the varied values on each fold, and returns a dict for each run.

    `config` is a YAML file, a recipe's name, an `ExperimentConfig` or a dict. `vary` maps dotted
    keys to lists of values. The dicts are the rows of `sweep.csv`. The same call resumes a sweep.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    values = {key: _values_by_text(key, each) for key, each in (vary or {}).items()}

    def config_with(*later: Layer) -> ExperimentConfig:
        layers = (reading.override_layer(overrides), *later)
        if config is None or isinstance(config, str | os.PathLike):
            return load(config, *layers)
        return load(None, Layer(as_config(config, has_data=False).to_dict()), *layers)

    trials = plan_trials({key: list(each) for key, each in values.items()}, folds, config_with)
    has_model_dir = any(item.startswith("model_dir=") for item in overrides)
    folder = trials[0].config.run_path + ("" if has_model_dir else "-sweep")
    rows = run_sweep(trials, os.fspath(model_dir or folder), restart).rows
    return [
        row | {"fold": row["fold"] or None} | {key: each[row[key]] for key, each in values.items()}
        for row in rows
    ]


def _values_by_text(key: str, values: Iterable[Any]) -> dict[str, Any]:
    """Spells each value as `--vary` would, and keeps the value itself for the results."""
    listed = [] if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    if not listed:
        raise UserError(f"vary: {key} should have a list of values, not {values!r}.")
    return {x if isinstance(x, str) else json.dumps(x, default=_plain): x for x in listed}


def _plain(value: Any) -> Any:
    """Converts what JSON lacks: a NumPy number, or a path."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
