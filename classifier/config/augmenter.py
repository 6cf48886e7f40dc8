"""Declares the `train_dataset.augmenter` section."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from classifier.config import values as v
from classifier.config.section import Choice, Section, option

_CROP = (
    "Zoom in on a random crop of the resized image that covers at least this fraction of its "
    "area. 1 turns cropping off."
)
_SHIFT = "Translate the image by a random whole number of pixels, up to this fraction of each side."
_ROTATE = "Rotate the image by a random angle of up to this many degrees in either direction."

Operation = Literal[
    "Identity",
    "AutoContrast",
    "Equalize",
    "Posterize",
    "Solarize",
    "Color",
    "Contrast",
    "Brightness",
    "Sharpness",
    "Rotate",
    "ShearX",
    "ShearY",
    "TranslateX",
    "TranslateY",
    "Invert",
    "SolarizeAdd",
    "Cutout",
]
PAPER_OPERATIONS = get_args(Operation)[:14]  # the operations in the RandAugment paper


class Augmenter(Section):
    """Serves as the base class of every `train_dataset.augmenter`."""

    name: str = option("", "")

    @property
    def mixes(self) -> bool:
        """Tells whether the augmenter blends pairs of images, with mixup or CutMix."""
        return False


class NoAugmentation(Augmenter, name="none"):
    """Leaves the images as they are."""


class Augmentation(Augmenter):
    """Holds the keys that all augmenters share, in the order in which they apply."""

    resized_crop: v.Share | None = option(
        None,
        "Random resized crop: train on a random crop of the full-size image that covers at least "
        "this fraction of its area. Images are then decoded at every step.",
    )
    crop: v.Share = option(1.0, _CROP)
    shift: v.Fraction = option(0.0, _SHIFT)
    rotate: v.Degrees = option(0.0, _ROTATE)
    flip: bool = option(False, "Flip each image horizontally with a probability of 50%.")
    color_jitter: v.Fraction = option(
        0.0,
        "Multiply brightness, contrast and saturation, each by a random factor between 1 minus "
        "this value and 1 plus this value.",
    )
    hue: v.Degrees = option(
        0.0, "Shift the hue by a random angle of up to this many degrees in either direction."
    )
    erase: v.Probability = option(
        0.0,
        "Random erasing: the probability that a rectangle covering 2-33% of the image is painted "
        "grey.",
    )
    mixup: v.Positive | None = option(
        None, "The alpha of the Beta distribution for mixup. null turns mixup off."
    )
    cutmix: v.Positive | None = option(
        None,
        "The alpha of the Beta distribution for CutMix. null turns CutMix off. If `mixup` is set "
        "too, each image gets one of the two.",
    )

    @property
    def mixes(self) -> bool:
        return bool(self.mixup or self.cutmix)


class BasicAugmentation(Augmentation, name="basic"):
    """Applies small random translations, crops and rotations."""

    crop: v.Share = option(0.7, _CROP)
    shift: v.Fraction = option(0.1, _SHIFT)
    rotate: v.Degrees = option(10.0, _ROTATE)


class Policy(Augmentation):
    """Holds the keys of the policy-based augmenters. The policy is applied after `hue`."""

    translate_pixels: v.NonNegative | None = option(
        None,
        "How many pixels `TranslateX` and `TranslateY` move the image at magnitude 10. Default: "
        "45% of the image's side.",
    )
    cutout_pixels: v.NonNegative | None = option(
        None,
        "Half the side of the square that `Cutout` erases at magnitude 10, in pixels. Default: "
        "18% of the image's side.",
    )


class RandAugment(Policy, name="randaugment"):
    """Applies randomly chosen operations (RandAugment, Cubuk et al. 2020)."""

    num_layers: Annotated[v.Count, Field(le=10)] = option(
        2, "How many operations are applied to each image."
    )
    magnitude: Annotated[v.NonNegative, Field(le=30)] = option(
        9.0, "The strength of the operations, where 10 is full strength."
    )
    magnitude_std: v.NonNegative = option(
        0.0,
        "The standard deviation of Gaussian noise that is added to each operation's magnitude. "
        "The result is clipped to the range 0 to 10.",
    )
    probability: v.Probability = option(
        1.0, "The probability that each chosen operation is applied."
    )
    operations: Annotated[tuple[Operation, ...], Field(min_length=1), v.Listed] | None = option(
        None,
        "The operations to choose from. Default: the operations in the paper, which are all but "
        "`Invert`, `SolarizeAdd` and `Cutout`.",
    )


class AutoAugment(Policy, name="autoaugment"):
    """Applies a learned augmentation policy (AutoAugment, Cubuk et al. 2019)."""

    policy: Literal["v0", "reduced_imagenet", "reduced_cifar10", "svhn", "simple"] = option(
        "v0", "Which of Model Garden's AutoAugment policies to apply."
    )


class TrivialAugment(Policy, name="trivialaugment"):
    """Applies one random operation at a random magnitude (Müller and Hutter 2021)."""


AUGMENTERS = Choice.of(
    NoAugmentation, BasicAugmentation, RandAugment, AutoAugment, TrivialAugment, default="basic"
)
