"""Turns a sweep's varied keys and folds into one config for each run, without TensorFlow."""

import hashlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.errors import UserError, argument
from classifier.loading import load

MAX_RUNS = 1000


class Trial(NamedTuple):
    """Describes one run of a sweep: one combination of the varied keys, on one fold."""

    setting: dict[str, str]  # the value of each varied key
    fold: int  # counted from 1, or 0 without cross-validation
    config: ExperimentConfig  # An invalid setting has the config of any valid setting.
    problem: str = ""  # why the setting is invalid

    @property
    def title_and_fold(self) -> str:
        return f"{self.title}, fold {self.fold}" if self.fold else self.title

    @property
    def title(self) -> str:
        return ", ".join(map("=".join, self.setting.items())) or "as configured"

    @property
    def folder_name(self) -> str:
        """Returns the run's folder name, which stays the same when values are added to a sweep."""
        pieces = []
        pairs = sorted(self.setting.items())
        if pairs:
            text = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in pairs)
            pieces.append(re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:80])
            pieces.append(hashlib.sha256(ascii(pairs).encode()).hexdigest()[:6])
        if self.fold:
            pieces.append(f"fold{self.fold}")
        return "_".join(pieces)


class _InvalidTrial(NamedTuple):
    """Holds one combination of the varied values on one fold, and why its config is invalid."""

    setting: dict[str, str]
    fold: int
    error: UserError


def plan_trials(
    varied: Mapping[str, Sequence[str]],
    fold_count: int | None,
    config_with: Callable[..., ExperimentConfig],
) -> list[Trial]:
    """Returns a trial for each combination of the values on each fold, with the valid ones first.

    `config_with` builds the sweep's config, with the given layers applied last.
    """
    _check_request(varied, fold_count)
    folds = range(1, fold_count + 1) if fold_count else [0]
    combinations = list(itertools.islice(itertools.product(*varied.values()), MAX_RUNS + 1))
    if len(combinations) * len(folds) > MAX_RUNS:
        raise UserError(
            f"{argument('vary')}, {argument('folds')}: these ask for over {MAX_RUNS:,} runs. Use "
            "fewer values or folds."
        )
    valid: list[Trial] = []
    invalid: list[_InvalidTrial] = []
    for values, fold in itertools.product(combinations, folds):
        setting = dict(zip(varied, values, strict=True))
        layers = [reading.override_layer(map("=".join, setting.items()), argument("vary"))]
        if fold:
            override = f"train_dataset.fold=[{fold}, {fold_count}]"
            layers.append(reading.override_layer([override], argument("folds")))
        try:
            valid.append(Trial(setting, fold, config_with(*layers)))
        except UserError as error:
            invalid.append(_InvalidTrial(setting, fold, error))
    if not valid:
        raise invalid[0].error
    _refuse_mistyped(valid, invalid)
    any_config = valid[0].config
    return valid + [
        Trial(setting, fold, any_config, str(error)) for setting, fold, error in invalid
    ]


def _check_request(varied: Mapping[str, Sequence[str]], fold_count: int | None) -> None:
    vary, folds = argument("vary"), argument("folds")
    if fold_count is not None and fold_count < 2:
        raise UserError(f"{folds}: should be 2 or more, not {fold_count}.")
    if not (varied or fold_count):
        raise UserError(f"there is nothing to compare. Add {vary} or {folds}.")
    for key, values in varied.items():
        if len(set(values)) < len(values):
            raise UserError(f"{vary} {key}: a value is given twice. Remove the repetition.")
        if key.partition(".")[0] in ("model_dir", "runtime") and key != "runtime.precision":
            raise UserError(
                f"{vary} {key}: must be the same for all of a sweep's runs. Set it in the config."
            )


def _refuse_mistyped(valid: list[Trial], invalid: list[_InvalidTrial]) -> None:
    """Raises the error of any varied value that is invalid on its own, such as a typo.

    A value that only conflicts with other keys is not refused. The sweep skips those trials.
    """
    valid_pairs = {pair for trial in valid for pair in trial.setting.items()}
    for trial in invalid:
        for pair in trial.setting.items() - valid_pairs:
            try:
                load(None, reading.override_layer(["=".join(pair)], argument("vary")))
            except UserError as error_alone:
                if str(error_alone) == str(trial.error):
                    raise
