"""The `train_dataset`, `validation_dataset` and `test_dataset` sections."""

from typing import Literal

from classifier.config import values as v
from classifier.config.section import Choice, ConfigError, Section, option, part

Builder = Literal["auto", "folder", "idx", "digits", "synthetic"]
GENERATED = ("digits", "synthetic")  # the builders that read no files


class NoAugmentation(Section):
    name: Literal["none"] = option("none", "Train on the images as they are.")


class BasicAugmentation(Section):
    name: Literal["basic"] = option("basic", "Small changes of position, size and angle.")
    crop: v.Share = option(0.7, "Zoom in on a random part with at least this share of the area.")
    shift: v.Fraction = option(0.1, "Move by whole pixels, up to this share of each side.")
    rotate: v.Degrees = option(10.0, "Turn by up to this many degrees either way.")
    flip: bool = option(False, "Mirror half of the images left to right.")


AUGMENTERS = Choice.of(NoAugmentation, BasicAugmentation, default="basic")
Augmenter = NoAugmentation | BasicAugmentation


class Source(Section):
    """The keys that all three datasets have."""

    builder: Builder = option("auto", "How to read the data. `auto` looks at `data_dir`.")
    data_dir: v.Path | None = option(None, "Where the data is.", free=True)
    split: str | None = option(
        None, "The sub-folder or IDX file prefix to read. Default: found by its usual names."
    )
    num_examples: v.Count | None = option(None, "How many examples `synthetic` makes.")

    def check_source(self, builder: str) -> None:
        for key in ("data_dir", "split"):
            if builder in GENERATED and getattr(self, key):
                raise ConfigError(
                    key,
                    f"the {builder} builder reads no files. Remove {key}, or set builder: auto.",
                )
        if self.num_examples and builder != "synthetic":
            raise ConfigError("num_examples", "examples are counted, not stated. Remove the key.")


class TrainDataset(Source):
    image_size: v.ImageSize | None = option(
        None,
        "The side, or [height, width], that images are resized to. Default: their own size if "
        "small; else 64 for `convnet` and `mlp`, and 224 for other models.",
    )
    num_channels: v.Count | None = option(
        None, "1 for grey or 3 for colour. Default: 3 if any image has colour."
    )
    num_classes: v.Count | None = option(
        None, "Default: found in the data. If stated, it is checked; `synthetic` makes this many."
    )
    mean: v.Means | None = option(
        None, "Subtracted from pixels scaled to 0..1, by channel. Default: ImageNet's."
    )
    std: v.Deviations | None = option(None, "Then divided by this. Default: ImageNet's.")
    batch_size: v.Count | None = option(
        None, "Examples a step. Default: 32; 128 from 20,000 examples on; less for tiny sets."
    )
    use_per_replica_batch_size: bool = option(
        False, "If true, the global batch is `batch_size` x replicas at the run's first start."
    )
    augmenter: Augmenter = part(AUGMENTERS, "Random changes to the training images.")
    validation_fraction: v.Fraction = option(
        0.1, "Held out when there is no validation data. 0 trains on everything."
    )
    cache: bool | None = option(
        None, "Keep decoded images in memory. Default: up to 2 GiB a dataset.", free=True
    )

    def check(self) -> None:
        self.check_source(self.builder)
        if self.num_channels not in (None, 1, 3):
            raise ConfigError("num_channels", f"should be 1 or 3, not {self.num_channels}.")
        if self.num_classes == 1:
            raise ConfigError("num_classes", "should be 2 or more: one class is no choice.")


class EvalDataset(Source):
    builder: Builder = option("auto", "Default: that of `train_dataset`.")
    image_size: v.ImageSize | None = option(None, "If stated, it must be that of `train_dataset`.")
    batch_size: v.Count | None = option(
        None, "Examples scored at once. Default: as many as are trained on at once.", free=True
    )
    use_per_replica_batch_size: bool | None = option(
        None, "Default: that of `train_dataset`.", free=True
    )

    @property
    def is_stated(self) -> bool:
        return self.builder != "auto" or bool(self.data_dir or self.split or self.num_examples)

    def builder_beside(self, train: TrainDataset) -> str:
        inherits = self.builder == "auto" and not (self.data_dir and train.builder in GENERATED)
        return train.builder if inherits else self.builder
