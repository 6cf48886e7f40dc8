"""The settings that touch the step, the state or the data order, and configs drawn from them."""

import io
import itertools
import random
import shutil
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

Choice = dict[str, str]  # the name of a value, for each setting

STEPS, EPOCHS, STAGE_STEPS = 6, 3, 4
TRAINING_IMAGES = {"few": 60, "enough for int8": 320}
BASE = [
    "train_dataset={batch_size: 8, image_size: 12}",
    f"train={{epochs: {EPOCHS}, steps: {STEPS}, time_history: {{log_steps: 4}}}}",
    "model.learning_rate.initial_lr=0.005",
    "train.callbacks.custom=marks:Marks",
]
_MODEL, _OPTIMIZER, _AUGMENTER = "model.model_params", "model.optimizer", "train_dataset.augmenter"
_OPTIMIZERS = ("sgd", "momentum", "rmsprop", "adam", "adamw", "lamb", "lars", "muon")
# For each setting, the overrides of each value. {data} is the folder that `write_data` fills.
SETTINGS: dict[str, dict[str, list[str]]] = {
    "task": {name: [f"task={name}"] for name in ("multiclass", "multilabel", "regression")},
    "decision": {
        "off": [],
        "on": ["decision.unfamiliar=0.3"],
        "recall": ["decision.recall={2: 0.3}"],  # A model of noise can meet only one target.
    },
    "loop": {length: [] for length in ("1", "3", "4", "100")},  # set for each job
    "model": {
        "mlp": ["model.name=mlp", f"{_MODEL}={{hidden_sizes: [8], batch_norm: yes, dropout: 0.2}}"],
        "convnet": ["model.name=convnet", f"{_MODEL}.filters=[4, 8]"],
        "siglip": ["model.name=siglip", f"{_MODEL}={{depth: 2, width: 12, patch_size: 4}}"],
        "vit": ["model.name=vit", f"{_MODEL}={{depth: 2, width: 12, patch_size: 4, dropout: 0.1}}"],
        "convnext": ["model.name=convnext", f"{_MODEL}={{depths: [1, 1], widths: [4, 8]}}"],
        "keras3": ["model.name=keras3_models:small"],
        "keras3-application": ["model.name=keras3_models:mobilenet"],
    },
    "optimizer": {name: [f"{_OPTIMIZER}.name={name}"] for name in _OPTIMIZERS},
    "average": {"off": [], "on": [f"{_OPTIMIZER}.moving_average_decay=0.9"]},
    "lookahead": {"off": [], "on": [f"{_OPTIMIZER}={{lookahead: true, lookahead_steps: 5}}"]},
    "clipping": {"off": [], "on": [f"{_OPTIMIZER}={{global_clipnorm: 0.5, clipvalue: 0.1}}"]},
    "schedule": {
        "cosine": ["model.learning_rate={name: cosine, warmup_epochs: 0.5}"],
        "stepped": ["model.learning_rate={name: stepped, boundaries: 1.5, multipliers: [1, 0.3]}"],
        "exponential": ["model.learning_rate={name: exponential, decay_epochs: 1}"],
        "out-of-fold head": [
            "model.pretrained={data}/{model}",
            "model.finetune={fit_head: true, freeze_backbone: true}",
            "model.learning_rate={name: constant, initial_lr: 0}",
            "train_dataset.cross_validation_folds=3",
        ],
    },
    "precision": {
        name: [f"runtime.precision={name}"] for name in ("auto", "float32", "bfloat16", "float16")
    },
    "replicas": {"1": [], "2": ["runtime.num_cpu_devices=2"]},
    "batch": {
        "whole": [],
        "accumulated": ["train.accumulation_steps=2"],
        "synchronised": ["model.sync_batch_norm=true"],
    },
    "finetune": {
        "off": [],
        "thaw": ["model.finetune={freeze_epochs: 1, layer_decay: 0.8}"],
        "head": ["model.finetune.freeze_backbone=true"],
        "frozen norm": ["model.finetune.freeze_batch_norm=true"],
        "last block": ["model.finetune.train_blocks=1"],
    },
    "start": {
        "random": [],
        "fitted head": ["model.pretrained={data}/{model}", "model.finetune.fit_head=true"],
    },
    "images": {name: [] for name in TRAINING_IMAGES},  # which chooses the folder that {data} names
    "resize": {"whole": [], "pad": ["train_dataset.resize=pad"]},
    "head": {
        "linear": [],
        "attentive": ["model.head=attentive"],
        "mean": ["model.head=[linear, multi_block, attentive]"],
    },
    "validation": {
        "usual": [],
        "fold": ["train_dataset.fold=[2, 3]"],
        "by content": ["train_dataset={split_by: content, max_examples: 256, fold: [1, 4]}"],
    },
    "pruning": {
        "off": [],
        "on": ["train.pruning={every_steps: 5, rate: {name: cubic, end_epoch: 1.5}}"],
    },
    "dynamics": {"off": [], "on": ["train.dynamics=true"]},
    "manifold mixup": {"off": [], "on": ["train.manifold_mixup.layers=auto"]},
    "distillation": {
        "off": [],
        "on": ["model.distill.teacher={data}/teacher-{task}"],
        "unlabelled": [
            "model.distill.teacher={data}/teacher-{task}",
            "unlabelled_dataset={split: train, environments: {s: {examples: [0, 32]}}}",
        ],
    },
    "self-training": {
        "off": [],
        "on": [
            "unlabelled_dataset={split: train, environments: {s: {examples: [0, 32], parts: 2}}}",
            "train.self_training.epochs_per_stage=2",
        ],
    },
    "augmenter": {
        "none": [f"{_AUGMENTER}=none"],
        "basic": [f"{_AUGMENTER}={{name: basic, flip: true, color_jitter: 0.2, erase: 0.5}}"],
        "policy": [f"{_AUGMENTER}={{name: randaugment, resized_crop: 0.3}}"],
        "mixing": [f"{_AUGMENTER}={{name: basic, mixup: 0.4, cutmix: 1}}"],
    },
    "source": {
        "cached": ["train_dataset.data_dir={data}/photos"],
        "streamed": ["train_dataset.data_dir={data}/photos", "train_dataset.cache=false"],
        "records": ["train_dataset.data_dir={data}/records", "train_dataset.cache=false"],
        # `local://` is fsspec's name for the disk, and is read in the way that `s3://` is.
        "fsspec": ["train_dataset.data_dir=local://{data}/photos", "train_dataset.cache=false"],
        "fsspec records": [
            "train_dataset.data_dir=local://{data}/records",
            "train_dataset.cache=false",
        ],
        "webdataset": ["train_dataset.data_dir={data}/shards", "train_dataset.cache=false"],
        "bands of TIFFs": [
            "train_dataset.data_dir={data}/rasters",
            "train_dataset.bands=[4, 2, 1]",
            "train_dataset.value_range=[0, 2200]",
        ],
        "parquet": ["train_dataset.data_dir={data}/hub", "train_dataset.cache=false"],
        "model-labelled": ["train_dataset.data_dir={data}/tables/sources.csv"],
        "archive": [
            "train_dataset.data_dir={data}/train.zip",
            r"train_dataset.group_pattern=\d(?=\.)",
            "train_dataset={validation_fraction: 0.25, exclude: [2/2.jpg], rename_labels: {0: 7}}",
        ],
    },
    "classes": {
        "plain": [],
        "sampled": ["train_dataset.sampling=balanced"],
        "weighted": ["model.loss={class_weights: balanced, label_smoothing: 0.1}"],
    },
    "environments": {"off": [], "on": ["train_dataset.environments.site={parts: 2}"]},
    "length": {"whole": [], "cut short": ["train.last_step=16"]},
    "saving": {
        "usual": [],
        "listed": ["train.checkpoint={at_steps: [1, 7], keep: 1}"],
        "often": ["train.checkpoint={every_steps: 5, keep: 2}"],
    },
    "evaluation": {
        "epochs": [],
        "steps": ["evaluation={every_steps: 7, monitor: loss}"],
        "patience": ["train.early_stopping={patience: 1, min_delta: 0.9}"],
    },
}
# What the trainer refuses.
_CLASHES = [
    {"batch": "synchronised", "model": "vit"},
    {"batch": "synchronised", "model": "siglip"},
    {"batch": "synchronised", "model": "convnext"},
    {"batch": "synchronised", "finetune": "head"},
    {"batch": "synchronised", "finetune": "frozen norm"},
    {"self-training": "on", "augmenter": "mixing"},
    {"validation": "fold", "source": "archive"},
    {"validation": "by content", "source": "archive"},
    {"head": "attentive", "model": "mlp"},
    {"head": "mean", "model": "mlp"},
    *(
        {"head": head, "model": model}
        for head in ("attentive", "mean")
        for model in ("keras3", "keras3-application")
    ),
    {"length": "cut short", "self-training": "on"},
    {"schedule": "out-of-fold head", "pruning": "on"},
    {"schedule": "out-of-fold head", "batch": "synchronised"},
    {"schedule": "out-of-fold head", "source": "archive"},
    {"schedule": "out-of-fold head", "validation": "fold"},
    {"schedule": "out-of-fold head", "validation": "by content"},
    {"schedule": "out-of-fold head", "finetune": "thaw"},
    {"schedule": "out-of-fold head", "finetune": "last block"},
    {"distillation": "on", "self-training": "on"},
    {"distillation": "unlabelled", "self-training": "on"},
    {"distillation": "on", "source": "archive"},  # whose classes are renamed
    {"distillation": "unlabelled", "source": "archive"},
    # A table's target is named after its column, and the teacher's is not.
    {"task": "regression", "distillation": "on", "source": "parquet"},
    {"task": "regression", "distillation": "unlabelled", "source": "parquet"},
    {"task": "regression", "distillation": "on", "source": "model-labelled"},
    {"task": "regression", "distillation": "unlabelled", "source": "model-labelled"},
    {"task": "regression", "decision": "recall"},
    {"task": "regression", "classes": "sampled"},
    {"task": "regression", "classes": "weighted"},
    {"task": "regression", "self-training": "on"},
    {"task": "multilabel", "self-training": "on"},
]


def draw_configs(seed: int, least: int) -> Iterator[Choice]:
    """Each brings as many new pairs of values as it can, until every pair has occurred."""
    chance = random.Random(seed)
    values = [(setting, value) for setting, options in SETTINGS.items() for value in options]
    missing = {
        (a, b)
        for a, b in itertools.combinations(values, 2)
        if a[0] != b[0] and is_valid(dict([a, b]))
    }
    while missing or least > 0:
        wanted = dict(chance.choice(sorted(missing))) if missing else {}
        draws = (
            {setting: chance.choice(list(options)) for setting, options in SETTINGS.items()}
            | wanted
            for _ in range(300)
        )
        choice = max(filter(is_valid, draws), key=lambda each: len(missing & _pairs(each)))
        missing, least = missing - _pairs(choice), least - 1
        yield choice


def overrides(choice: Choice, data: Path) -> list[str]:
    chosen = (item for setting, value in choice.items() for item in SETTINGS[setting][value])
    named = (
        item.replace("{model}", choice["model"]).replace("{task}", choice["task"])
        for item in (*BASE, *chosen)
    )
    return [item.replace("{data}", str(folder_of(choice, data))) for item in named]


def folder_of(choice: Choice, data: Path) -> Path:
    return data / str(TRAINING_IMAGES[choice["images"]])


def boundaries(choice: Choice) -> dict[str, list[int]]:
    """The steps after which something happens, by its kind."""
    stages = [
        STEPS * EPOCHS + n * STAGE_STEPS for n in range(1 + 2 * (choice["self-training"] == "on"))
    ]
    last = 2 * STEPS if choice["evaluation"] == "patience" else stages[-1]
    last = min(last, 16) if choice["length"] == "cut short" else last
    periods = {
        "log line": 4,
        "epoch": STEPS,
        "evaluation": 7 if choice["evaluation"] == "steps" else STEPS,
        "save": 5 * (choice["saving"] == "often"),
        "lookahead": 5 * (choice["lookahead"] == "on"),
        "mask": 5 * (choice["pruning"] == "on"),
    }
    found = {kind: list(range(period, last, period)) for kind, period in periods.items() if period}
    found |= {"first step": [1], "last step": [last], "stage": [s for s in stages if s < last]}
    found |= {"save": [1, 7]} if choice["saving"] == "listed" else {}
    found |= {"thaw": [STEPS]} if choice["finetune"] == "thaw" else {}
    return {kind: steps for kind, steps in found.items() if steps}


def write_data(folder: Path, training_images: int) -> None:
    """Noisy photos in three uneven classes, as files, shards of each kind, and an archive."""
    import pyarrow as pa
    import pyarrow.parquet
    import tensorflow as tf

    generator = np.random.default_rng(0)
    (folder / "records").mkdir(parents=True)
    (folder / "hub").mkdir()
    for split, count in (("train", training_images), ("validation", 21), ("test", 10)):
        with tf.io.TFRecordWriter(f"{folder}/records/{split}.tfrecord") as shard:
            for index in range(count):
                label = min(index % 4, 2)
                pixels = generator.integers(0, 200, (*generator.integers(14, 30, 2), 3), np.uint8)
                pixels[..., label] += 20
                Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
                path = folder / f"photos/{split}/{label}/{index}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(jpeg.getvalue())
                example = tf.train.Example()
                example.features.feature["image/encoded"].bytes_list.value.append(jpeg.getvalue())
                example.features.feature["image/class/label"].int64_list.value.append(label)
                shard.write(example.SerializeToString())
        paths = sorted(folder.glob(f"photos/{split}/*/*"))
        rows = pa.Table.from_pylist(
            [{"image": p.read_bytes(), "label": p.parent.name} for p in paths]
        )
        pyarrow.parquet.write_table(rows, folder / f"hub/{split}.parquet", row_group_size=9)
        write_shard_and_rasters(folder, split, paths)
    shutil.make_archive(f"{folder}/train", "zip", folder / "photos", "train")
    lines = ["path,label,source,split"]
    for split in ("train", "test"):
        for index, path in enumerate(sorted(folder.glob(f"photos/{split}/*/*"))):
            source = "person" if index % 3 else "model"
            lines.append(f"../{path.relative_to(folder)},{path.parent.name},{source},{split}")
    (folder / "tables").mkdir()  # Beside `photos`, the table would be taken for their labels.
    (folder / "tables/sources.csv").write_text("\n".join(lines))


def write_shard_and_rasters(folder: Path, split: str, photos: list[Path]) -> None:
    """Writes the photos again, as a WebDataset shard and as TIFFs of six 16-bit bands."""
    import tifffile

    (folder / "shards").mkdir(exist_ok=True)
    with tarfile.open(folder / f"shards/{split}.tar", "w") as shard:
        for path in photos:
            for ending, data in (("jpg", path.read_bytes()), ("cls", path.parent.name.encode())):
                member = tarfile.TarInfo(f"{path.stem}.{ending}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
            raster = folder / f"rasters/{split}/{path.parent.name}/{path.stem}.tif"
            raster.parent.mkdir(parents=True, exist_ok=True)
            bands = np.tile(Image.open(path), 2).astype(np.uint16) * 10
            tifffile.imwrite(raster, bands, photometric="minisblack", planarconfig="contig")


def write_runs(folder: Path, choice: Choice) -> None:
    """The short runs that it starts or learns from, beside the data."""
    import classifier

    needed = {}
    if choice["start"] != "random" or choice["schedule"] == "out-of-fold head":
        needed[choice["model"]] = SETTINGS["model"][choice["model"]]
    if choice["distillation"] != "off":
        keys = [f"task={choice['task']}", "train_dataset.image_size=16"]
        needed[f"teacher-{choice['task']}"] = [*SETTINGS["model"]["convnet"], *keys]
    for name, keys in needed.items():
        place = [f"model_dir={folder}/{name}", f"train_dataset.data_dir={folder}/photos"]
        classifier.train_and_eval(classifier.load_config(None, [*BASE[:3], *keys, *place]))


def is_valid(choice: Choice) -> bool:
    return not any(clash.items() <= choice.items() for clash in _CLASHES)


def _pairs(choice: Choice) -> set[tuple[tuple[str, str], tuple[str, str]]]:
    return set(itertools.combinations(choice.items(), 2))
