"""Finds how runs differ: in their configs, and in ways that make their scores incomparable."""

import json
from collections.abc import Iterator

from classifier.errors import listing
from classifier.reports import fitted_head
from classifier.reports.history import History


def config_differences(histories: list[History]) -> dict[str, list[str]]:
    """Returns each config key on which the runs differ, with every run's value as text."""
    configs = [history.spec.config for history in histories]
    flat_configs = [{key: value for key, value, _ in config.leaves()} for config in configs]
    keys = dict.fromkeys(key for values in flat_configs for key in values if key != "model_dir")
    differences = {}
    for key in keys:
        row = []
        for config, values in zip(configs, flat_configs, strict=True):
            if config.only_fits_head and fitted_head.is_unused_key(key):
                row.append("not used")
            else:
                row.append(json.dumps(values.get(key), ensure_ascii=False, default=str))
        if len(set(row)) > 1:
            differences[key] = row
    return differences


def comparison_warnings(histories: list[History]) -> Iterator[str]:
    """Yields each reason why the runs' scores cannot be compared directly."""
    for split in ("validation", "test"):
        labelled_sets = [
            history.images_by_split[split]
            for history in histories
            if split in history.images_by_split
        ]
        image_sets = [{digest for digest, _ in labelled} for labelled in labelled_sets]
        if any(images != image_sets[0] for images in image_sets):
            sizes = listing(f"{len(images):,}" for images in image_sets)
            yield (
                f"the {split} scores are of different images ({sizes}, with "
                f"{len(set.intersection(*image_sets)):,} in common), so they do not show which "
                "model is better. To test that on the same images, run "
                "`classifier compare OLD NEW`."
            )
        elif any(labelled != labelled_sets[0] for labelled in labelled_sets):
            yield (
                f"the {split} scores are of the same images, but with different labels, so they "
                "do not show which model is better."
            )
    for history in histories:
        for warning in history.spec.warnings:
            yield f"{history.name}: {warning}"
        # Only the scores of the exported model, with its decision rules, have a `warnings` key.
        entries = [entry for entry in (history.best, history.summary.get("test")) if entry]
        has_raw_score = any("warnings" not in entry for entry in entries)
        if history.spec.config.decision.recall and has_raw_score:
            yield (
                f"{history.name}: a score here is from before its recall targets were applied. "
                "Run `classifier evaluate` to score the model with the targets applied."
            )
