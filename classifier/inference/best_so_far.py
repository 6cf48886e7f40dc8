"""Stores the best model of an unfinished `auto`, so that `predict` can use it after a stop.

Saving a run takes seconds. This file takes none, since it only names a fitted head's backbone.
"""

import json
import logging
from typing import Any, NamedTuple

from classifier.errors import UserError
from classifier.inference.decisions import Decisions
from classifier.inference.model import Model, ModelSource
from classifier.inference.network import LazyNetwork, sha256_of
from classifier.models.records import WeightsSource
from classifier.planning import pretrained
from classifier.runs.array_files import DamagedArrays, read_arrays, write_arrays
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import AUTO, RunDirectory, open_saved
from classifier.runs.spec import RunSpec
from classifier.runs.tensors import Tensors
from classifier.tasks.base import task_of

log = logging.getLogger(__name__)
FILE = f"{AUTO}/best.npz"


class BestSoFar(NamedTuple):
    """Holds a model that is either a head on `model.pretrained`, or the run of a trial."""

    spec: RunSpec
    decisions: Decisions
    head: Tensors | None = None
    trial_run: str | None = None  # the name of the run's folder in `auto/`

    def store(self, run: RunDirectory) -> None:
        about = {
            "spec": self.spec.encode().decode(),
            "decision": self.decisions.describe(),
            "trial_run": self.trial_run,
        }
        write_arrays(run, FILE, {"about": json.dumps(about), **(self.head or {})})


def open_best_so_far(run: RunDirectory) -> Model | None:
    """Returns the best model of the search in `run`, or None if no search is under way there."""
    try:
        arrays = read_arrays(run, FILE)
        about: dict[str, Any] = json.loads(str(arrays["about"]))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except DamagedArrays:
        raise UserError(f"{run / FILE}: is damaged. Run `classifier auto` again.") from None
    log.info(
        f"`classifier auto` has not finished in {run.shown}. This is its best model so far, which "
        "has no check for unfamiliar images yet."
    )
    spec = RunSpec.decode(about["spec"], run / FILE)
    decisions = Decisions.described(task_of(spec), about["decision"], bank=None)
    if name := about["trial_run"]:
        checkpoint: Checkpoint = open_saved(RunDirectory(run / f"{AUTO}/{name}"))[1]
        weights = WeightsSource(checkpoint.path, lambda: checkpoint.weights, checkpoint.digest)
    else:
        head = {name: weight for name, weight in arrays.items() if name != "about"}
        digest = sha256_of([about["spec"], [weight.tobytes().hex() for weight in head.values()]])
        weights = WeightsSource(run / FILE, lambda: _backbone(spec) | head, digest, True)
    network = LazyNetwork(spec.config, decisions.task.width, weights)
    source = ModelSource(run.shown, search=RunDirectory(run / AUTO), digest=weights.digest)
    return Model(spec, network, decisions, source)


def _backbone(spec: RunSpec) -> Tensors:
    name = str(spec.config.model.pretrained)
    fetched = pretrained.fetch(name)
    if not spec.pretrained or fetched.origin.sha256 != spec.pretrained.sha256:
        raise UserError(
            f"model.pretrained: {name} has changed since the head was fitted to it. Restore those "
            "weights, or run `classifier auto` again."
        )
    return fetched.weights
