"""Labels examples from the names of their classes, with an image-text model."""

from collections.abc import Sequence

import numpy as np

from classifier.config.dataset import PIXEL_KEYS, TrainDataset
from classifier.data.examples import Examples
from classifier.inference.encoder import Encoder
from classifier.inference.heads.linear import LinearHead
from classifier.inference.opening import pretrained_network
from classifier.models import hub
from classifier.planning import pretrained

DOWNLOAD_MEGABYTES = 800
# Removing all of the bias would invent members for a class that no image belongs to.
_REMOVED_BIAS = 0.5


def is_downloaded() -> bool:
    return hub.Repository(pretrained.IMAGE_TEXT_MODEL).is_downloaded()


def without_prompt_bias(logits: np.ndarray) -> np.ndarray:
    """Lowers the logits of the classes whose prompts suit all of these images, such as "shirt".

    A class's bias is its mean logit. Each answer's images count equally in that mean, or a class
    would be lowered just for being common.
    """
    answers = logits.argmax(1)
    bias = np.mean([logits[answers == answer].mean(0) for answer in np.unique(answers)], 0)
    return logits - _REMOVED_BIAS * bias


class ZeroShot:
    """Compares images with a prompt for each class. `dataset` says how their pixels are read."""

    def __init__(self, classes: Sequence[str], dataset: TrainDataset) -> None:
        published = pretrained.published(pretrained.IMAGE_TEXT_MODEL, classes)
        self._head = LinearHead.of(published.weights)
        config = pretrained.spec_as_published(published).config
        keys = {key: getattr(dataset, key) for key in (*PIXEL_KEYS, "cache_dir")}
        config = config.replace(
            train_dataset=config.train_dataset.replace(**keys),
            model=config.model.replace(finetune={"fit_head": True}),  # which allows rounding
        )
        self.network = pretrained_network(config, published.path, published.origin.sha256)

    def logits(self, examples: Examples, precision: str = "float32") -> np.ndarray:
        return self._head.logits(Encoder(self.network, precision).encode(examples, None))
