"""Searches images for copies of a run's training images, which a comparison of hashes misses."""

import importlib.util

import numpy as np

from classifier.data import manifest, run_data
from classifier.data.examples import Examples
from classifier.errors import UserError
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.console import hidden_logs

MAX_TRAINING_IMAGES = 20_000  # The search decodes every training image.


class NotSearched(UserError):
    """Reports why the training images cannot be searched."""


def find_copies(run: RunDirectory, spec: RunSpec, examples: Examples) -> np.ndarray:
    """Returns the digests of the examples that copy a training image, or that share its group.

    A copy may be re-saved, resized, mirrored or slightly cropped.
    """
    if not importlib.util.find_spec("cv2"):
        raise NotSearched("opencv-python-headless is not installed")
    from classifier.evaluation.audit.findings import Audit  # slow to import

    trained = manifest.known_facts([run.manifest("train")])["digest"]
    if len(trained) > MAX_TRAINING_IMAGES:
        raise NotSearched(f"there are over {MAX_TRAINING_IMAGES:,} training images")
    try:
        with hidden_logs():  # What has changed in the training data does not matter here.
            train = run_data.read_split(run, spec, "train")
    except UserError:
        raise NotSearched("the training images cannot be read") from None
    train = train.subset(np.isin(train.facts["digest"], trained))
    if not len(train):
        raise NotSearched("the training images are gone")
    splits = {"train": train, "test": examples}
    audit = Audit(splits, spec.config.task, spec.config.train_dataset, features=None, effort=0)
    return np.array(audit.leaks_into(splits), np.uint64)
