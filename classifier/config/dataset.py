"""The `train_dataset`, `validation_dataset` and `test_dataset` sections."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from classifier.config import values as v
from classifier.config.augmenter import AUGMENTERS, Augmenter
from classifier.config.section import ConfigError, Section, option, part

Builder = Literal["auto", "folder", "csv", "records", "tfds", "idx", "digits", "synthetic"]
GENERATED = ("digits", "synthetic")  # the builders that read no files
PREPROCESSING_KEYS = (
    "image_size",
    "resize",
    "crop_fraction",
    "interpolation",
    "num_channels",
    "mean",
    "std",
)


class Source(Section):
    """The keys that all three datasets have."""

    KEYS_OF: ClassVar[dict[str, tuple[str, ...]]] = {
        "csv": ("image_dir", "path_column", "label_column", "split_column", "environment_column"),
        "records": ("filenames", "image_key", "label_key", "first_label", "class_names"),
        "tfds": ("name", "download", "image_key", "label_key"),
        "synthetic": ("num_examples",),
    }

    builder: Builder = option("auto", "How to read the data. `auto` looks at `data_dir`.")
    data_dir: v.Path | None = option(None, "The data's folder; for `csv`, its table.", free=True)
    split: str | None = option(
        None, "Which part to read; for `tfds`, perhaps a slice. Default: found by its usual names."
    )
    image_dir: v.Path | None = option(
        None, "`csv`: where the paths start. Default: found beside the table.", free=True
    )
    path_column: str | None = option(None, "`csv`: the column of paths or ids. Default: found.")
    label_column: str | None = option(None, "`csv`: the column of labels. Default: found.")
    split_column: str | None = option(None, "`csv`: the column of splits. Default: found, if any.")
    environment_column: str | None = option(None, "`csv`: the column that names environments.")
    filenames: v.Paths | None = option(
        None, "`records`: the shards, or patterns such as `a-*`, within `data_dir`.", free=True
    )
    image_key: str | None = option(
        None, "`records`, `tfds`: the image's feature. For `records`, `image/encoded` by default."
    )
    label_key: str | None = option(
        None, "`records`, `tfds`: the label's feature. For `records`, `image/class/label`."
    )
    first_label: Annotated[v.Index, Field(le=1)] | None = option(
        None, "`records`: whether labels start at 0 or 1. Default: found, where that is clear."
    )
    class_names: tuple[str, ...] | None = option(
        None, "`records`: the labels' names, in order. Default: those in the records, or numbers."
    )
    name: str | None = option(None, "`tfds`: the data set, as in `cifar10` or `mnist:3.0.1`.")
    download: bool = option(False, "`tfds`: fetch and prepare it if it isn't there.", free=True)
    num_examples: v.Count | None = option(None, "`synthetic`: how many to make. Default: 1,024.")

    @property
    def folder(self) -> str:
        assert self.data_dir
        return self.data_dir

    def check_source(self, builder: str) -> None:
        for key in ("data_dir", "split"):
            if builder in GENERATED and getattr(self, key):
                raise ConfigError(
                    key,
                    f"the {builder} builder reads no files. Remove {key}, or set builder: auto.",
                )
        for key in Source.fields():
            users = [name for name, keys in self.KEYS_OF.items() if key in keys]
            may_be_found = builder == "auto" and key != "num_examples"
            if users and self.states(key) and builder not in users and not may_be_found:
                raise ConfigError(key, f"only the {' or '.join(users)} builder uses it. Remove it.")
        if len(set(self.class_names or ())) < len(self.class_names or ()):
            raise ConfigError("class_names", "lists a name twice. Give each class its own.")


class Environment(Source):
    examples: Annotated[tuple[v.Index, ...], v.Pair] | None = option(
        None,
        "Only the examples [from, before], from 0: of arrays and records in their order, and of "
        "files in a fixed shuffled one.",
    )
    rotate: Annotated[tuple[v.Real, ...], v.Pair] | None = option(
        None, "Turn each image by a fixed angle within [least, most] degrees."
    )
    parts: Annotated[v.Count, Field(le=1000)] = option(
        1, "Split the examples and the angles, in order, into this many numbered environments."
    )

    @property
    def is_elsewhere(self) -> bool:
        return any(map(self.states, ("builder", "data_dir", "filenames", "name")))

    @property
    def is_view(self) -> bool:
        return any(map(self.states, ("examples", "rotate", "parts")))

    def check(self) -> None:
        self.check_source(self.builder)
        for key in Source.fields():
            if self.states(key) and key != "split" and not self.is_elsewhere:
                raise ConfigError(key, "has no effect without a data_dir here. Move it up.")
        if self.examples and self.examples[0] >= self.examples[1]:
            raise ConfigError("examples", "is empty. Write [from, before].")


def check_environment_name(name: str) -> None:
    if not name or "/" in name or name in ("worst", "sparsity"):
        raise ConfigError((), f"{name!r} cannot name an environment in the log. Rename it.")


class Dataset(Source):
    environments: str | tuple[str, ...] | dict[str, Any] | None = option(
        None,
        "Named parts of the data: `auto` (each sub-folder, or value of `environment_column`), a "
        "list of those, or a section of names. See [methods.md](methods.md#environments).",
    )

    def check(self) -> None:
        stated = self.environments or ("auto" if self.environment_column else None)
        stated = (stated,) if isinstance(stated, str) and stated != "auto" else stated
        if isinstance(stated, tuple) and len(set(stated)) < len(stated):
            raise ConfigError("environments", "lists a name twice. List each once.")
        if isinstance(stated, tuple | dict):
            values, stated = stated if isinstance(stated, dict) else dict.fromkeys(stated), {}
            for name, value in values.items():
                try:
                    check_environment_name(name)
                    stated[name] = Environment.parse(value)
                except ConfigError as error:
                    raise error.under("environments", name) from None
        object.__setattr__(self, "environments", stated)

    @property
    def is_all_elsewhere(self) -> bool:
        """Whether each of its environments is a source of its own."""
        stated = self.environments
        return isinstance(stated, dict) and all(each.is_elsewhere for each in stated.values())


class TrainDataset(Dataset):
    """Under `model.pretrained`, the PREPROCESSING_KEYS default to those of the weights."""

    image_size: v.ImageSize | None = option(
        None,
        "The side, or [height, width], that images are resized to. Default: their own size if "
        "small; else 64 for `mlp` and the two convnets, and 224 for other models.",
    )
    resize: Literal["whole", "center_crop", "model_garden"] | None = option(
        None,
        "Squeeze the `whole` image to `image_size` (the default), crop its centre, or crop and "
        "resize exactly as Model Garden does.",
    )
    crop_fraction: v.Share | None = option(
        None, "How much of the shorter side `center_crop` keeps. Default: 0.875."
    )
    interpolation: Literal["bilinear", "bicubic"] | None = option(
        None, "How to resize. Default: `bilinear`."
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
    sampling: Literal["uniform", "balanced"] = option(
        "uniform", "`balanced` draws all classes equally often, and so repeats the rare ones."
    )
    on_bad_image: Literal["error", "skip"] = option(
        "error", "Whether unreadable images stop the start, or are left out.", free=True
    )
    cache_dir: v.Path | None = option(
        None, "For converted images and unpacked shards. Default: `~/.cache/classifier`.", free=True
    )
    cache: bool | None = option(
        None,
        "Keep decoded images in memory; under `resized_crop` or `resize: model_garden`, their "
        "files. Default: up to 2 GiB of decoded images a dataset.",
        free=True,
    )

    def check(self) -> None:
        super().check()
        self.check_source(self.builder)
        if self.num_channels not in (None, 1, 3):
            raise ConfigError("num_channels", f"should be 1 or 3, not {self.num_channels}.")
        if self.crop_fraction and self.resize not in (None, "center_crop"):
            raise ConfigError("crop_fraction", "has no effect. Set resize: center_crop.")
        if self.resize == "model_garden" and self.interpolation:
            raise ConfigError("interpolation", "has no effect under resize: model_garden.")
        if self.resize == "model_garden" and isinstance(self.image_size, tuple):
            raise ConfigError("image_size", "should be one number under resize: model_garden.")
        if self.num_classes == 1:
            raise ConfigError("num_classes", "should be 2 or more: one class is no choice.")


class EvalDataset(Dataset):
    builder: Builder = option("auto", "Default: that of `train_dataset`.")
    image_size: v.ImageSize | None = option(None, "If stated, it must be that of `train_dataset`.")
    batch_size: v.Count | None = option(
        None, "Examples scored at once. Default: as many as are trained on at once.", free=True
    )
    use_per_replica_batch_size: bool | None = option(
        None, "Default: that of `train_dataset`.", free=True
    )
    cache: bool | None = option(None, "Default: that of `train_dataset`.", free=True)

    @property
    def is_stated(self) -> bool:
        keys = ("builder", "data_dir", "split", "filenames", "name", "num_examples", "environments")
        return any(map(self.states, keys))

    def builder_beside(self, train: TrainDataset) -> str:
        inherits = self.builder == "auto" and not (self.data_dir and train.builder in GENERATED)
        return train.builder if inherits else self.builder

    def beside(self, train: TrainDataset) -> "EvalDataset":
        """With how to read, and perhaps where, taken from the training data."""
        builder = self.builder_beside(train)
        keys = {
            key for name, keys in self.KEYS_OF.items() if builder in (name, "auto") for key in keys
        }
        keys -= {"filenames", "num_examples"}
        if self.data_dir and not self.environments:
            keys.discard("environment_column")
        if self.split or self.filenames or self.name or self.environments:
            keys.add("data_dir")
        taken = {key: getattr(train, key) for key in keys if not self.states(key)}
        return self.replace(builder=builder, **taken)
