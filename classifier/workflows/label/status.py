"""Describes a project's progress for the page: its counts, accuracy and background work."""

import os
from collections.abc import Sequence
from typing import Any

from classifier.inference import zero_shot
from classifier.tasks.multiclass.scoring import wilson_interval
from classifier.workflows.label.learning import Score
from classifier.workflows.label.project import Project
from classifier.workflows.label.views import open_suspects

FEWEST_FOR_ACCURACY = 10
_FEWEST_FOR_TREND = 40  # images in the sample, and labels
_SMALL_GAIN = 0.015  # in accuracy, from doubling the labels
_JOB_TITLES = {
    "features": "Suggestions are not available",
    "zero_shot": "Suggestions from the class names are not available",
    "audit": "The labels could not be checked",
}


def status_of(project: Project) -> dict[str, Any]:
    snapshot, pile, jobs = project.snapshot(), project.pile, project.jobs
    last_change = project.store.last_change()
    problems = [f"{_JOB_TITLES[name]}: {job.problem}" for name, job in jobs.items() if job.problem]
    if project.destination.problem:
        problems.append(
            "Your labels are safe, but the table is not being updated. "
            + project.destination.problem
        )
    zero_shot_job = jobs.get("zero_shot")
    is_answering = bool(zero_shot_job and zero_shot_job.is_running)
    has_all_names = project.zero_shot_names == snapshot.vocabulary.names
    offers_zero_shot = project.may_use_zero_shot(snapshot) and not is_answering
    return {
        "version": f"{snapshot.version}, {pile.is_unreadable.sum()}",
        "data": os.path.basename(project.request.base.train_dataset.data_dir or "") or "images",
        "destination": project.destination.path,
        "command": project.auto_command(),
        "classes": [
            {"name": name, "count": snapshot.class_counts[name]}
            for name in snapshot.vocabulary.names
        ],
        "has_tags": snapshot.vocabulary.has_tags,
        "counts": {
            "images": len(pile),
            "open": int(snapshot.is_open.sum()),
            "unreadable": int(pile.is_unreadable.sum()),
            "pending": pile.pending_count if jobs["features"].is_running else 0,
            **{
                key: snapshot.state_counts[key]
                for key in ("person", "model", "skipped", "unusable")
            },
        },
        "sample": {"size": len(snapshot.sample), "skipped": snapshot.skipped_in_sample},
        "accuracy": _accuracy(project.learner.fit.score),
        "is_fitted": project.learner.fit.version == snapshot.version,
        "curve": list(filter(None, map(_accuracy, project.learner.curve))),
        "trend": trend_of(project.learner.curve),
        "zero_shot": {
            "is_running": is_answering,
            "is_offered": offers_zero_shot and not (has_all_names and project.learner.zero_shot),
            "megabytes": 0 if zero_shot.is_downloaded() else zero_shot.DOWNLOAD_MEGABYTES,
        },
        "audit": {
            "is_running": project.is_auditing,
            "findings": None if project.suspects is None else len(open_suspects(project, snapshot)),
        },
        "undo": last_change and last_change._asdict(),
        "problems": problems,
        "news": project.destination.news,
    }


def trend_of(curve: Sequence[Score]) -> str:
    """Tells whether the second half of the labels has helped: `rising`, `flat` or `unknown`."""
    if len(curve) < 2 or min(curve[-1].examples, curve[-1].labels) < _FEWEST_FOR_TREND:
        return "unknown"
    half, whole = (score.correct / score.examples for score in curve[-2:])
    return "rising" if whole - half > _SMALL_GAIN else "flat"


def _accuracy(score: Score | None) -> dict[str, Any] | None:
    if not score or score.examples < FEWEST_FOR_ACCURACY:
        return None
    value = score.correct / score.examples
    return score._asdict() | {"value": value, "interval": wilson_interval(value, score.examples)}
