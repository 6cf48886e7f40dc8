"""Reads what a run has logged, for its report and for comparisons."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from classifier.data import manifest
from classifier.reports import fitted_head
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec

LabelledDigests = set[tuple[int, str]]  # each image's digest and label


@dataclasses.dataclass(frozen=True)
class History:
    """Holds what a run has logged so far."""

    name: str
    spec: RunSpec
    lines: list[dict[str, Any]]  # of `metrics.jsonl`
    summary: dict[str, Any]  # empty while a job runs
    best: dict[str, Any] | None  # the best validation scores
    images_by_split: Mapping[str, LabelledDigests] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, run: RunDirectory) -> "History":
        """Reads a run's history. It writes nothing, so it is safe while the run is training."""
        spec = run.spec()
        summary = run.summary()
        checkpoint = None if summary else run.checkpoints.newest_intact()[0]
        best = checkpoint.metadata.progress.best if checkpoint else summary.get("best")
        try:
            text = run.files.read(run / "metrics.jsonl")
            # Whatever follows the last newline is still being written.
            lines = [json.loads(line) for line in text.split(b"\n")[:-1]]
        except (FileNotFoundError, ValueError):
            checkpoint = checkpoint or run.checkpoints.newest_intact()[0]
            lines = checkpoint.metadata.progress.lines if checkpoint else []
        images_by_split = {
            split: manifest.labelled_digests(run.manifest(split))
            for split in spec.data
            if split in ("validation", "test")
        }
        return cls(run.shown, spec, lines, summary, best, images_by_split)

    @property
    def status(self) -> str:
        return self.summary.get("status", "running, or killed")

    @property
    def head_description(self) -> str | None:
        """Says how the model was made if the run only fits a head, and is None otherwise."""
        return fitted_head.describe_fit(self.spec) if self.spec.config.only_fits_head else None

    def curve_points(self, split: str, key: str) -> list[tuple[float, float]]:
        """Returns a metric's (epoch, value) pairs. A run that only fits a head has no curves."""
        if self.spec.config.only_fits_head:
            return []
        return [
            (line["epoch"], line[key])
            for line in self.lines
            if line["split"] == split and key in line
        ]

    def interruption_epochs(self) -> list[float]:
        """Returns the epochs at which the run was resumed, or at which it now stands stopped."""
        steps = list(self.spec.resumed_at)
        if self.status in ("stopped", "failed"):
            steps.append(self.summary["step"])
        last_line = self.lines[-1] if self.lines else {"epoch": 0, "step": 1}
        return [step * last_line["epoch"] / last_line["step"] for step in steps]
