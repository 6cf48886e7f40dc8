"""The `train_dataset`, `validation_dataset` and `test_dataset` sections."""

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
CROPS = ("center_crop", "squeezed_crop")  # the ways to resize that take a `crop_fraction`
AS_SHOWN: Final = "as_shown"  # the `bands` of files that are taken as a picture viewer shows them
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
    """Tells whether `interpolation` applies to this way of resizing."""
    return resize != "model_garden"


class Source(Section):
    """Says where data is and how to read it, for a dataset or an environment."""

    KEYS_OF: ClassVar[dict[str, tuple[str, ...]]] = {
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
        "auto", "How to read the data. `auto` looks at `data_dir`; `csv` reads any kind of table."
    )
    data_dir: v.Path | None = option(None, "The data: a folder, archive or table.", free=True)
    layout: Literal["class_folders", "split_folders", "tables", "file_names"] | None = option(
        None,
        "How a folder gives its labels, however many images that leaves unused. Default: found.",
        free=True,
    )
    split: str | None = option(
        None, "Which split to read; for `tfds`, perhaps a slice. Default: found by its usual names."
    )
    image_dir: v.Path | None = option(
        None, "Where a table's paths start. Default: found beside the table.", free=True
    )
    path_column: str | None = option(None, "The column of paths or ids. Default: found.")
    label_column: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = option(
        None,
        "The column of labels, or a list of one for each class, tag or target. Default: found.",
    )
    split_column: str | None = option(None, "The column of splits. Default: found, if any.")
    environment_column: str | None = option(None, "The column that names environments.")
    group_column: str | None = option(
        None, "The column of patients, sellers or the like, whose images are held out together."
    )
    label_pattern: v.Pattern | None = option(
        None, "A regular expression whose first group is the label, in a file's name or path."
    )
    group_pattern: v.Pattern | None = option(None, "The same for the group.")
    encoding: str | None = option(
        None, "That of a table, or of a zip's names, such as `gbk`. Default: found.", free=True
    )
    filenames: v.Paths | None = option(
        None, "`records`: the shards, or patterns such as `a-*`, within `data_dir`.", free=True
    )
    image_key: str | None = option(
        None, "`records`, `tfds`, `parquet`: where the image is. For `records`, `image/encoded`."
    )
    label_key: str | None = option(
        None, "`records`, `tfds`: the label's feature. For `records`, `image/class/label`."
    )
    first_label: Annotated[v.Index, Field(le=1)] | None = option(
        None, "`records`: whether labels start at 0 or 1. Default: found, where that is clear."
    )
    class_names: tuple[str, ...] | None = option(
        None,
        "`records`: the classes, tags or targets in order. Default: the records', or numbers.",
    )
    name: str | None = option(None, "`tfds`: the data set, as in `cifar10` or `mnist:3.0.1`.")
    download: bool = option(False, "`tfds`: fetch and prepare it if it isn't there.", free=True)
    num_examples: v.Count | None = option(None, "`synthetic`: how many to make. Default: 1,024.")

    @property
    def folder(self) -> str:
        assert self.data_dir
        return self.data_dir

    @property
    def wants_table(self) -> bool:
        return self.builder == "csv" or self.layout == "tables" or any(map(self.states, TABLE_KEYS))

    def check_source(self, builder: str) -> None:
        for kind in ("label", "group"):
            if self.states(f"{kind}_column") and self.states(f"{kind}_pattern"):
                problem = f"contradicts {kind}_column. Remove one."
                raise ConfigError(f"{kind}_pattern", problem, f"{kind}_column", is_mutual=True)
        for key in ("data_dir", "split"):
            if builder in GENERATED and getattr(self, key):
                raise ConfigError(
                    key,
                    f"the {builder} builder reads no files. Remove {key}, or set builder: auto.",
                    "builder",
                )
        for key in Source.fields():
            users = [name for name, keys in self.KEYS_OF.items() if key in keys]
            may_be_found = builder == "auto" and key != "num_examples"
            if users and self.states(key) and builder not in users and not may_be_found:
                raise ConfigError(
                    key, f"only the {' or '.join(users)} builder uses it. Remove it.", "builder"
                )
        if len(set(self.class_names or ())) < len(self.class_names or ()):
            raise ConfigError("class_names", "lists a name twice. Give each class its own.")


class Environment(Source):
    """Describes one named subset of a dataset, such as a hospital or a rotation."""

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
    """A dataset is a source that may be divided into environments."""

    environments: str | tuple[str, ...] | dict[str, Any] | None = option(
        None,
        "Named subsets of the data: `auto` (each sub-folder, or value of `environment_column`), a "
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
    """Describes the training data, and the preprocessing that all data gets."""

    image_size: v.ImageSize | None = option(
        None,
        "The side, or [height, width], that images are resized to. Default: their own size if "
        "small; else 64 for `mlp` and the two convnets, and 224 for other models.",
    )
    resize: Literal["whole", "pad", "center_crop", "squeezed_crop", "model_garden"] | None = option(
        None,
        "Squeeze the `whole` image to `image_size` (the default); keep its shape, and `pad` it "
        "with `mean`; crop its centre; squeeze `crop_fraction` of both sides; or crop and resize "
        "exactly as Model Garden does.",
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
    augmenter: Augmenter = subsection(AUGMENTERS, "Random changes to the training images.")
    validation_fraction: v.Fraction = option(
        0.1, "Held out when there is no validation data. 0 trains on everything."
    )
    fold: Annotated[tuple[v.Count, ...], v.Pair] | None = option(
        None,
        "[k, K]: validate on the k-th of K stratified folds of the training data, which keep "
        "groups whole. `sweep --folds` sets it.",
    )
    sampling: Literal["uniform", "balanced"] = option(
        "uniform", "`balanced` draws all classes equally often, and so repeats the rare ones."
    )
    label_separator: Annotated[str, Field(min_length=1)] | None = option(
        None, "What lies between the tags in a cell or a name. Default: found, in a table."
    )
    ignore_labels: v.Names | None = option(
        None, "Leave out the images with these labels. Of tags, only the tag is left out."
    )
    rename_labels: dict[v.Name, v.Name] | None = option(
        None, "Old names to new ones. Classes that get the same name are merged."
    )
    exclude: v.Path | tuple[v.Path, ...] | None = option(
        None,
        "Images to leave out: a list of paths and patterns such as `*_mask.png`, or a file with "
        "one on each line.",
        free=True,
    )
    corrections: v.Path | None = option(
        None,
        "The file that `audit.html` saves: images to leave out, and labels to change.",
        free=True,
    )
    new_labels: v.Names | None = option(
        None,
        "The classes or tags that `corrections` adds. Any other is a typo.",
        free=True,
    )
    duplicates: tuple[v.Names, ...] | None = option(
        None, "Lists of the names of images that are held out together. `auto` finds them."
    )
    bit_depth: Annotated[v.Count, Field(ge=8, le=16)] | None = option(
        None, "How many bits the values of 16-bit images use, as 12 in many X-rays. Default: 16."
    )
    bands: v.Counts | Literal["as_shown"] | None = option(
        None,
        "Which bands of an image the model sees, from 1: one, or three. `as_shown` takes a fourth "
        "band for transparency, and a stack for its first page. Default: the file's colours.",
    )
    value_range: tuple[v.Real, ...] | None = option(
        None,
        "The values that become [black, white] in DICOM, TIFF and 16-bit images. Default: a "
        "DICOM file's window, or all of 8 or 16 bits.",
    )
    on_bad_image: Literal["error", "skip"] = option(
        "error", "Whether unreadable images stop the start, or are left out.", free=True
    )
    cache_dir: v.Path | None = option(
        None,
        "For features, and what is converted or unpacked. Default: `~/.cache/classifier`.",
        free=True,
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
        if isinstance(self.bands, tuple) and len(self.bands) not in (1, 3):
            raise ConfigError("bands", "should list one band or three, as in [4, 3, 2].")
        if (ends := self.value_range) is not None and (len(ends) != 2 or ends[0] == ends[1]):
            raise ConfigError("value_range", "should be [black, white], as in [-1000, 400].")
        if self.value_range and self.bit_depth:
            raise ConfigError("value_range", "contradicts bit_depth. Remove one.", "bit_depth")
        if self.crop_fraction and self.resize not in (None, *CROPS):
            raise ConfigError("crop_fraction", "has no effect. Set resize: center_crop.", "resize")
        if self.resize == "model_garden" and self.interpolation:
            raise ConfigError(
                "interpolation", "has no effect under resize: model_garden.", "resize"
            )
        if self.resize == "model_garden" and isinstance(self.image_size, tuple):
            raise ConfigError("image_size", "should be one number under resize: model_garden.")
        if both := set(self.ignore_labels or ()) & set(self.rename_labels or ()):
            raise ConfigError("rename_labels", f"{min(both)} is in ignore_labels too. Remove one.")
        if self.new_labels and not self.corrections:
            raise ConfigError("new_labels", "has no effect without corrections. Remove it.")
        if "" in (self.rename_labels or {}).values():
            raise ConfigError("rename_labels", "has an empty name. Use ignore_labels for that.")
        if self.fold and (self.fold[0] > self.fold[1] or self.fold[1] < 2):
            raise ConfigError("fold", "should be [k, K], with k from 1 to K, and K from 2.")
        if self.fold and self.states("validation_fraction"):
            raise ConfigError("validation_fraction", "contradicts fold. Remove it.", "fold")


class EvalDataset(Dataset):
    """Describes validation, test or unlabelled data. What it leaves out is `train_dataset`'s."""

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
        is_fileless = train.builder in (*GENERATED, "python")
        inherits = self.builder == "auto" and not (self.data_dir and is_fileless)
        return train.builder if inherits else self.builder

    def beside(self, train: TrainDataset) -> "EvalDataset":
        """With how to read, and perhaps where, taken from the training data."""
        builder = self.builder_beside(train)
        keys = {
            key for name, keys in self.KEYS_OF.items() if builder in (name, "auto") for key in keys
        }
        keys -= {"filenames", "num_examples"}
        if self.data_dir:  # other data may be laid out in another way, and has no need of groups
            keys -= {"layout", "group_column", "group_pattern"}
        if self.data_dir and not self.environments:
            keys.discard("environment_column")
        if self.states("label_column") or self.states("label_pattern"):
            keys -= {"label_column", "label_pattern"}
        if self.split or self.filenames or self.name or self.environments:
            keys.add("data_dir")
        taken = {key: getattr(train, key) for key in keys if not self.states(key)}
        return self.replace(builder=builder, **taken)

    def without_inherited(self, train: TrainDataset, builder: str) -> "EvalDataset":
        """Without what `beside` has taken, and this builder has no use for."""
        keys = {key for keys in self.KEYS_OF.values() for key in keys} - set(
            self.KEYS_OF.get(builder, ())
        )
        same = [key for key in keys if getattr(self, key) == getattr(train, key)]
        return self.replace(**{key: self.default(key) for key in same})


class Datasets(NamedTuple):
    """Holds the dataset sections of one experiment, by split."""

    train: TrainDataset
    validation: EvalDataset = EvalDataset()
    test: EvalDataset = EvalDataset()
    unlabelled: EvalDataset = EvalDataset()
    labels: LabelKind = "classes"

    @property
    def sections(self) -> dict[str, Any]:
        return {split: getattr(self, split) for split in self._fields[:-1]}
