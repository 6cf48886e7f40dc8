"""Declares the dataset sections: training, validation, test and unlabelled data."""

from typing import Annotated, Any, ClassVar, Final, Literal, NamedTuple

from pydantic import Field

from classifier.config import values as v
from classifier.config.augmenter import AUGMENTERS, Augmenter
from classifier.config.section import ConfigError, Section, option, subsection
from classifier.config.tasks import LabelKind

Builder = Literal[
    "auto",
    "folder",
    "csv",
    "parquet",
    "webdataset",
    "npz",
    "pixels",
    "records",
    "tfds",
    "idx",
    "python",
    "digits",
    "synthetic",
]
GENERATED = ("digits", "synthetic")  # the builders that read no files
_COLUMNS = ("label_column", "split_column", "environment_column", "group_column")
_PATTERNS = ("label_pattern", "group_pattern")
TABLE_KEYS = ("image_dir", "path_column", *_COLUMNS)
CROPS = ("center_crop", "squeezed_crop")  # the `resize` modes that use `crop_fraction`
AS_SHOWN: Final = "as_shown"  # the value of `bands` that reads files as an image viewer does
PIXEL_KEYS = ("bit_depth", "bands", "value_range")
PREPROCESSING_KEYS = (
    "image_size",
    "resize",
    "crop_fraction",
    "interpolation",
    "num_channels",
    "mean",
    "std",
)


def takes_interpolation(resize: str | None) -> bool:
    """Tells whether the `interpolation` key applies to this `resize` mode."""
    return resize != "model_garden"


class Source(Section):
    """Describes where the data of a dataset or an environment is, and how to read it."""

    # These are the builder-specific keys that each builder reads.
    KEYS_BY_BUILDER: ClassVar[dict[str, tuple[str, ...]]] = {
        "folder": ("layout", *TABLE_KEYS, *_PATTERNS, "encoding"),
        "csv": ("layout", *TABLE_KEYS, *_PATTERNS, "encoding"),
        "parquet": ("image_key", *_COLUMNS, *_PATTERNS),
        "webdataset": (*_COLUMNS, *_PATTERNS, "encoding"),
        "pixels": ("label_column", "split_column", "encoding"),
        "python": (*TABLE_KEYS, *_PATTERNS),
        "records": ("filenames", "image_key", "label_key", "first_label", "class_names"),
        "tfds": ("name", "download", "image_key", "label_key"),
        "synthetic": ("num_examples",),
    }

    builder: Builder = option(
        "auto",
        "The format of the data. `auto` detects the format from `data_dir`. `csv` reads any kind "
        "of table.",
    )
    data_dir: v.Path | None = option(
        None, "The path of the data: a folder, an archive or a table.", free=True
    )
    layout: Literal["class_folders", "split_folders", "tables", "file_names"] | None = option(
        None,
        "Where the labels of a folder's images come from. A layout that you set is used even if "
        "it leaves many images unused. Default: detected.",
        free=True,
    )
    split: str | None = option(
        None,
        "The split to read. For `tfds`, this may be a slice such as `train[:80%]`. Default: the "
        "split with a conventional name, such as `train`, `val` or `test`.",
    )
    image_dir: v.Path | None = option(
        None,
        "The folder that a table's image paths are relative to. Default: detected next to the "
        "table.",
        free=True,
    )
    path_column: str | None = option(
        None, "The table column that holds the image paths or ids. Default: detected."
    )
    label_column: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = option(
        None,
        "The table column that holds the labels, or a list with one column for each class, tag "
        "or regression target. Default: detected.",
    )
    split_column: str | None = option(
        None,
        "The table column that assigns each row to a split. Default: detected, if there is one.",
    )
    environment_column: str | None = option(
        None,
        "The table column that assigns each row to an environment (a named subset of the data).",
    )
    group_column: str | None = option(
        None,
        "The table column that identifies a group, such as a patient or a seller. All images of "
        "a group are held out together.",
    )
    label_pattern: v.Pattern | None = option(
        None,
        "A regular expression that is matched against each file's name or path. Its first "
        "capture group is the label.",
    )
    group_pattern: v.Pattern | None = option(
        None,
        "A regular expression that is matched against each file's name or path. Its first "
        "capture group identifies the image's group, as `group_column` does.",
    )
    encoding: str | None = option(
        None,
        "The text encoding of a table or of the file names in a zip archive, such as `gbk`. "
        "Default: detected.",
        free=True,
    )
    filenames: v.Paths | None = option(
        None,
        "For `records`: the TFRecord shards within `data_dir`, as names or as patterns such as "
        "`a-*`.",
        free=True,
    )
    image_key: str | None = option(
        None,
        "For `records`, `tfds` and `parquet`: the feature or column that holds the image. "
        "Default for `records`: `image/encoded`.",
    )
    label_key: str | None = option(
        None,
        "For `records` and `tfds`: the feature that holds the label. Default for `records`: "
        "`image/class/label`.",
    )
    first_label: Annotated[v.Index, Field(le=1)] | None = option(
        None,
        "For `records`: the number of the first class, 0 or 1. Default: detected, if the labels "
        "leave no doubt.",
    )
    class_names: tuple[str, ...] | None = option(
        None,
        "For `records`: the names of the classes, tags or regression targets, in label order. "
        "Default: the names in the records, or else numbers.",
    )
    name: str | None = option(
        None, "For `tfds`: the name of the dataset, such as `cifar10` or `mnist:3.0.1`."
    )
    download: bool = option(
        False, "For `tfds`: download and prepare the dataset if it is missing.", free=True
    )
    num_examples: v.Count | None = option(
        None, "For `synthetic`: how many examples to generate. Default: 1,024."
    )

    @property
    def folder(self) -> str:
        """Returns `data_dir`, which must be set."""
        assert self.data_dir
        return self.data_dir

    @property
    def wants_table(self) -> bool:
        """Tells whether the config asks for the labels to be read from a table."""
        return self.builder == "csv" or self.layout == "tables" or any(map(self.states, TABLE_KEYS))

    def check_source(self, builder: str) -> None:
        """Raises `ConfigError` for contradictory keys, or keys that `builder` does not use."""
        for kind in ("label", "group"):
            if self.states(f"{kind}_column") and self.states(f"{kind}_pattern"):
                problem = f"contradicts {kind}_column. Remove one of the two keys."
                raise ConfigError(f"{kind}_pattern", problem, f"{kind}_column", is_mutual=True)
        for key in ("data_dir", "split"):
            if builder in GENERATED and getattr(self, key):
                raise ConfigError(
                    key,
                    f"the {builder} builder reads no files. Remove {key}, or set builder: auto.",
                    "builder",
                )
        for key in Source.fields():
            builders_using_key = [
                name for name, keys in self.KEYS_BY_BUILDER.items() if key in keys
            ]
            may_apply = builder == "auto" and key != "num_examples"
            if (
                builders_using_key
                and self.states(key)
                and builder not in builders_using_key
                and not may_apply
            ):
                raise ConfigError(
                    key,
                    f"only the {' or '.join(builders_using_key)} builder uses it. Remove it, or "
                    "change the builder.",
                    "builder",
                )
        if len(set(self.class_names or ())) < len(self.class_names or ()):
            raise ConfigError("class_names", "lists a name twice. Give each class its own name.")


class Environment(Source):
    """Describes one named subset of a dataset, such as a hospital or a rotation."""

    examples: Annotated[tuple[v.Index, ...], v.Pair] | None = option(
        None,
        "Use only the examples in the index range [start, stop], counted from 0 and excluding "
        "`stop`. Arrays and records are indexed in their stored order, and files in a fixed "
        "shuffled order.",
    )
    rotate: Annotated[tuple[v.Real, ...], v.Pair] | None = option(
        None,
        "Rotate each image by an angle in the range [min, max] degrees. An image's angle is the "
        "same in every epoch.",
    )
    parts: Annotated[v.Count, Field(le=1000)] = option(
        1,
        "Divide the examples and the range of angles, in order, into this many numbered "
        "environments.",
    )

    @property
    def has_own_source(self) -> bool:
        """Tells whether the environment has its own data source, apart from its dataset's."""
        return any(map(self.states, ("builder", "data_dir", "filenames", "name")))

    @property
    def is_view(self) -> bool:
        """Tells whether the environment slices, rotates or divides the data that it reads."""
        return any(map(self.states, ("examples", "rotate", "parts")))

    def check(self) -> None:
        self.check_source(self.builder)
        for key in Source.fields():
            if self.states(key) and key != "split" and not self.has_own_source:
                raise ConfigError(
                    key,
                    "has no effect in an environment that has no data_dir of its own. Move it up "
                    "to the dataset section.",
                )
        if self.examples and self.examples[0] >= self.examples[1]:
            raise ConfigError(
                "examples", "is empty. Write [start, stop], with start less than stop."
            )


def check_environment_name(name: str) -> None:
    """Refuses a name that would be ambiguous in metric names such as `worst/accuracy`."""
    if not name or "/" in name or name in ("worst", "sparsity"):
        raise ConfigError(
            (),
            f"{name!r} cannot name an environment, because its metrics would be ambiguous in the "
            "log. Rename it.",
        )


class Dataset(Source):
    """Describes a data source that may be divided into environments."""

    environments: str | tuple[str, ...] | dict[str, Any] | None = option(
        None,
        "Divides the data into named subsets, such as hospitals. `auto` makes an environment of "
        "each sub-folder, or of each value of `environment_column`. A list selects some of those "
        "environments by name. A section maps each name to the keys of that environment. See "
        "[methods.md](methods.md#environments).",
    )

    def check(self) -> None:
        """Normalizes `environments` to None, `auto`, or a dict from names to `Environment`s."""
        environments = self.environments or ("auto" if self.environment_column else None)
        if isinstance(environments, str) and environments != "auto":
            environments = (environments,)
        if isinstance(environments, tuple):
            if len(set(environments)) < len(environments):
                raise ConfigError("environments", "lists a name twice. List each name once.")
            environments = dict.fromkeys(environments)
        if isinstance(environments, dict):
            parsed = {}
            for name, value in environments.items():
                try:
                    check_environment_name(name)
                    parsed[name] = Environment.parse(value)
                except ConfigError as error:
                    raise error.under("environments", name) from None
            environments = parsed
        object.__setattr__(self, "environments", environments)

    @property
    def all_environments_have_own_source(self) -> bool:
        """Tells whether every environment of the dataset has its own data source."""
        environments = self.environments
        return isinstance(environments, dict) and all(
            environment.has_own_source for environment in environments.values()
        )


class TrainDataset(Dataset):
    """Describes the training data, and the preprocessing that all data gets."""

    image_size: v.ImageSize | None = option(
        None,
        "The size that images are resized to: one number for a square, or [height, width]. "
        "Default: the images' own size if they are small. Otherwise 64 for `mlp`, `convnet` and "
        "`strided_convnet`, and 224 for other models.",
    )
    resize: Literal["whole", "pad", "center_crop", "squeezed_crop", "model_garden"] | None = option(
        None,
        "How an image is fitted to `image_size`. `whole` (the default) stretches the whole "
        "image. `pad` keeps the aspect ratio and pads with `mean`. `center_crop` crops the "
        "centre. `squeezed_crop` keeps `crop_fraction` of both sides and stretches the crop. "
        "`model_garden` crops and resizes exactly as Model Garden does.",
    )
    crop_fraction: v.Share | None = option(
        None,
        "The fraction of the shorter side that `center_crop` keeps, or of both sides that "
        "`squeezed_crop` keeps. Default: 0.875.",
    )
    interpolation: Literal["bilinear", "bicubic"] | None = option(
        None, "The interpolation method for resizing. Default: `bilinear`."
    )
    num_channels: v.Count | None = option(
        None,
        "The number of input channels: 1 for greyscale or 3 for colour. Default: 3 if any image "
        "has colour, and otherwise 1.",
    )
    num_classes: v.Count | None = option(
        None,
        "The number of classes. If set, it is checked against the data, and `synthetic` "
        "generates this many classes. Default: counted in the data.",
    )
    mean: v.Means | None = option(
        None,
        "The per-channel mean that is subtracted from the pixels, after they are scaled to the "
        "range 0 to 1. Default: ImageNet's mean.",
    )
    std: v.Deviations | None = option(
        None,
        "The per-channel standard deviation that the pixels are divided by, after `mean` is "
        "subtracted. Default: ImageNet's standard deviation.",
    )
    batch_size: v.Count | None = option(
        None,
        "The number of examples in each training step. Default: 32, or 128 for 20,000 examples "
        "or more, or less than 32 for a tiny dataset.",
    )
    use_per_replica_batch_size: bool = option(
        False,
        "Treat `batch_size` as the batch of each replica. The global batch is then `batch_size` "
        "times the number of replicas that the run first started with.",
    )
    augmenter: Augmenter = subsection(
        AUGMENTERS, "The data augmentation that is applied to the training images."
    )
    validation_fraction: v.Fraction = option(
        0.1,
        "The fraction of the training data that is held out for validation when there is no "
        "separate validation data. 0 trains on all of the data.",
    )
    fold: Annotated[tuple[v.Count, ...], v.Pair] | None = option(
        None,
        "[k, K] divides the training data into K stratified folds, and validates on fold k. A "
        "group is never divided between folds. `classifier sweep --folds` sets this key.",
    )
    cross_validation_folds: Annotated[v.Count, Field(ge=2, le=20)] | None = option(
        None,
        "Hold nothing out: fit the head to all of the training data, and use the out-of-fold "
        "outputs of this many folds as the validation outputs. It suits only a run that fits a "
        "head and takes no training steps. `classifier auto` sets this key.",
    )
    split_by: Literal["path", "content"] = option(
        "path",
        "What is hashed to assign an image to the validation data or to a fold. With `path`, an "
        "edited image keeps its side. With `content`, a renamed image does.",
    )
    max_examples: v.Count | None = option(
        None,
        "Use only this many of the training images. The sample is stratified, and is chosen by "
        "the images' content. A held-out fraction or fold is taken from the sample.",
    )
    sampling: Literal["uniform", "balanced"] = option(
        "uniform",
        "How training examples are sampled. `uniform` uses each example equally often. "
        "`balanced` samples each class equally often, and so repeats the examples of rare "
        "classes.",
    )
    label_separator: Annotated[str, Field(min_length=1)] | None = option(
        None,
        "For `multilabel`: the text that separates the tags in a table cell or a name. Default: "
        "detected, for a table.",
    )
    ignore_labels: v.Names | None = option(
        None,
        "Leave out the images that have these labels. For `multilabel`, only the tag is left "
        "out, and the image is kept.",
    )
    rename_labels: dict[v.Name, v.Name] | None = option(
        None,
        "A mapping from old label names to new names. Classes that get the same name are merged.",
    )
    exclude: v.Path | tuple[v.Path, ...] | None = option(
        None,
        "The images to leave out: a list of paths and patterns such as `*_mask.png`, or a file "
        "that has one path or pattern on each line.",
        free=True,
    )
    corrections: v.Path | None = option(
        None,
        "The path of a corrections file saved from `audit.html`, which lists images to leave out "
        "and labels to change.",
        free=True,
    )
    new_labels: v.Names | None = option(
        None,
        "The new classes or tags that the `corrections` file may introduce. Any other unknown "
        "label in that file is treated as a typo.",
        free=True,
    )
    duplicates: tuple[v.Names, ...] | None = option(
        None,
        "Lists of the names of duplicate images. The images in each list are held out together. "
        "`classifier auto` fills in this key.",
    )
    bit_depth: Annotated[v.Count, Field(ge=8, le=16)] | None = option(
        None,
        "How many bits the values in 16-bit images really use. Many X-rays use 12. Default: 16.",
    )
    bands: v.Counts | Literal["as_shown"] | None = option(
        None,
        "Which bands of an image the model sees, counted from 1: either one band or three. "
        "`as_shown` reads a file as an image viewer does, with a fourth band as transparency and "
        "only the first page of a stack. Default: the file's own colours.",
    )
    value_range: tuple[v.Real, ...] | None = option(
        None,
        "The two pixel values that are mapped to [black, white] in DICOM, TIFF and 16-bit "
        "images. Default: a DICOM file's window, or else the full range of 8 or 16 bits.",
    )
    on_bad_image: Literal["error", "skip"] = option(
        "error",
        "What to do about unreadable images: `error` stops before training starts, and `skip` "
        "leaves them out.",
        free=True,
    )
    cache_dir: v.Path | None = option(
        None,
        "The folder for cached features, converted networks and unpacked archives. Default: "
        "`~/.cache/classifier`.",
        free=True,
    )
    cache: bool | None = option(
        None,
        "Keep the decoded images in memory. With `resized_crop` or `resize: model_garden`, the "
        "encoded files are kept instead. Default: keep up to 2 GiB of decoded images for each "
        "dataset.",
        free=True,
    )

    def check(self) -> None:
        super().check()
        self.check_source(self.builder)
        if self.num_channels not in (None, 1, 3):
            raise ConfigError("num_channels", f"should be 1 or 3, not {self.num_channels}.")
        if isinstance(self.bands, tuple) and len(self.bands) not in (1, 3):
            raise ConfigError("bands", "should list one band or three, as in [4, 3, 2].")
        ends = self.value_range
        if ends is not None and (len(ends) != 2 or ends[0] == ends[1]):
            raise ConfigError(
                "value_range", "should be [black, white]: two different values, as in [-1000, 400]."
            )
        if self.value_range and self.bit_depth:
            raise ConfigError(
                "value_range", "contradicts bit_depth. Remove one of the two keys.", "bit_depth"
            )
        if self.crop_fraction and self.resize not in (None, *CROPS):
            raise ConfigError(
                "crop_fraction",
                f"has no effect with resize: {self.resize}. Set resize: center_crop, or remove "
                "the key.",
                "resize",
            )
        if self.resize == "model_garden" and self.interpolation:
            raise ConfigError(
                "interpolation", "has no effect with resize: model_garden. Remove it.", "resize"
            )
        if self.resize == "model_garden" and isinstance(self.image_size, tuple):
            raise ConfigError(
                "image_size",
                "should be one number, because resize: model_garden makes square images.",
            )
        if both := set(self.ignore_labels or ()) & set(self.rename_labels or ()):
            raise ConfigError(
                "rename_labels",
                f"{min(both)} is in ignore_labels too. Remove it from one of the two keys.",
            )
        if self.new_labels and not self.corrections:
            raise ConfigError("new_labels", "has no effect without corrections. Remove it.")
        if "" in (self.rename_labels or {}).values():
            raise ConfigError(
                "rename_labels",
                "renames a label to an empty name. To leave a label out, use ignore_labels.",
            )
        if self.fold and (self.fold[0] > self.fold[1] or self.fold[1] < 2):
            raise ConfigError(
                "fold", "should be [k, K], where K is at least 2 and k is between 1 and K."
            )
        for key in ("fold", "validation_fraction"):
            if self.cross_validation_folds and self.states(key):
                raise ConfigError(
                    "cross_validation_folds",
                    f"contradicts {key}, since it holds nothing out. Remove one of the two keys.",
                    key,
                    is_mutual=True,
                )
        if self.fold and self.states("validation_fraction"):
            raise ConfigError(
                "validation_fraction",
                "contradicts fold, which already chooses the validation data. Remove it.",
                "fold",
            )


class EvalDataset(Dataset):
    """Describes validation, test or unlabelled data. Unset keys are taken from `train_dataset`."""

    builder: Builder = option(
        "auto", "The format of the data. Default: the same as `train_dataset.builder`."
    )
    image_size: v.ImageSize | None = option(
        None, "The image size. If set, it must equal `train_dataset.image_size`."
    )
    batch_size: v.Count | None = option(
        None,
        "The number of examples that are evaluated at once. Default: the number of examples in "
        "one training forward pass.",
        free=True,
    )
    use_per_replica_batch_size: bool | None = option(
        None,
        "Treat `batch_size` as the batch of each replica. Default: the same as in `train_dataset`.",
        free=True,
    )
    cache: bool | None = option(
        None,
        "Keep the decoded images in memory. Default: the same as `train_dataset.cache`.",
        free=True,
    )

    @property
    def is_stated(self) -> bool:
        """Tells whether the config says where this dataset's data comes from."""
        keys = ("builder", "data_dir", "split", "filenames", "name", "num_examples", "environments")
        return any(map(self.states, keys))

    def inherited_builder(self, train: TrainDataset) -> str:
        """Returns this dataset's builder, which is inherited from `train` if it is `auto`."""
        is_fileless = train.builder in (*GENERATED, "python")
        inherits = self.builder == "auto" and not (self.data_dir and is_fileless)
        return train.builder if inherits else self.builder

    def beside(self, train: TrainDataset) -> "EvalDataset":
        """Returns a copy whose unset reading options are inherited from the training data.

        `data_dir` is inherited too, if this section only selects a part of the data, such as a
        split.
        """
        builder = self.inherited_builder(train)
        keys = {
            key
            for name, keys in self.KEYS_BY_BUILDER.items()
            if builder in (name, "auto")
            for key in keys
        }
        keys -= {"filenames", "num_examples"}
        if self.data_dir:
            # Separate data may have a different layout, and needs no groups to be held out.
            keys -= {"layout", "group_column", "group_pattern"}
        if self.data_dir and not self.environments:
            keys.discard("environment_column")
        if self.states("label_column") or self.states("label_pattern"):
            keys -= {"label_column", "label_pattern"}
        if self.split or self.filenames or self.name or self.environments:
            keys.add("data_dir")
        inherited = {key: getattr(train, key) for key in keys if not self.states(key)}
        return self.replace(builder=builder, **inherited)

    def without_inherited(self, train: TrainDataset, builder: str) -> "EvalDataset":
        """Returns a copy without the keys that `beside` inherited but `builder` does not use."""
        builder_keys = {key for keys in self.KEYS_BY_BUILDER.values() for key in keys}
        unused = builder_keys - set(self.KEYS_BY_BUILDER.get(builder, ()))
        inherited = [key for key in unused if getattr(self, key) == getattr(train, key)]
        return self.replace(**{key: self.default(key) for key in inherited})


class Datasets(NamedTuple):
    """Holds the dataset sections of one experiment, by split."""

    train: TrainDataset
    validation: EvalDataset = EvalDataset()
    test: EvalDataset = EvalDataset()
    unlabelled: EvalDataset = EvalDataset()
    labels: LabelKind = "classes"

    @property
    def sections(self) -> dict[str, Any]:
        """Returns the four dataset sections by the name of their split."""
        return {split: getattr(self, split) for split in self._fields[:-1]}
