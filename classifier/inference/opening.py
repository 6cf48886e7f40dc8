"""Opens a run, an export or a published model as a `Model`."""

import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Sequence
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.config.model import FAMILIES, find_family
from classifier.config.tasks import Decision
from classifier.data import run_data
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.errors import AccessDenied, UserError, argument
from classifier.inference.best_so_far import open_best_so_far
from classifier.inference.decisions import Decisions, is_fitted
from classifier.inference.exported_files import LiteRtRunner, OnnxRunner, SavedModelRunner
from classifier.inference.exported_graph import GRAPH, ExportedGraph
from classifier.inference.exported_model import ExportedModel
from classifier.inference.heads.linear import LinearHead
from classifier.inference.model import Model, ModelSource
from classifier.inference.network import LazyNetwork
from classifier.inference.out_of_fold import OutOfFold
from classifier.inference.zero_shot_model import ZeroShotModel
from classifier.models import hub
from classifier.models.records import WeightsSource
from classifier.planning import pretrained
from classifier.runs import garden
from classifier.runs.checkpoints import Checkpoint, check_format
from classifier.runs.directory import RECORD, RunDirectory, open_saved
from classifier.runs.export_folder import CARD, LITERT, ONNX, SAVED_MODEL, VARIABLES, ExportFolder
from classifier.runs.spec import RunSpec
from classifier.runtime.packages import has_tensorflow
from classifier.runtime.startup import LazyModule
from classifier.tasks.base import Task, task_of

log = logging.getLogger(__name__)
probe = LazyModule("classifier.models.probe")

PathLike = str | os.PathLike[str]
_FILE_FORMATS = {".onnx": (ONNX, OnnxRunner), ".tflite": (LITERT, LiteRtRunner)}


def open_model(
    path: PathLike, checkpoint: PathLike | None = None, classes: Sequence[str] | None = None
) -> Model:
    """Opens a run directory, an export of any format, or a model on the hub or in its layout.

    For a run, `checkpoint` is `best`, `latest` or a path. The default is its `export.checkpoint`.
    A published image-text model answers with one of `classes`, without any training.
    """
    place = RunDirectory(path)
    is_unfinished_auto = place.files.exists(place / RECORD)
    if place.is_run or is_unfinished_auto or garden.is_model_dir(place.files, place.path):
        if classes:
            raise pretrained.cannot_take_classes(place.shown)
        return _open_run(place, checkpoint)
    model_file = _exported_file(place)
    is_export = bool(model_file) or ExportFolder(place.path, SAVED_MODEL).has_model
    if not (is_export or hub.is_hub_name(place.shown) or hub.is_model_folder(place.shown)):
        exists = place.files.exists(place.path)
        problem = "is no run and no export" if exists else "does not exist"
        raise UserError(f"{place.shown}: {problem}. Name a model_dir, or its export/.")
    if checkpoint is not None:
        raise UserError(
            f"{argument('checkpoint')}: only a run has checkpoints, and {place.shown} is no run. "
            "Leave it out."
        )
    if is_export and classes:
        raise pretrained.cannot_take_classes(place.shown)
    if model_file:
        return _open_file(model_file)
    return _open_export(place) if is_export else _open_published(place.shown, classes)


def open_checkpoint(run: RunDirectory, spec: RunSpec, checkpoint: Checkpoint) -> Model:
    """Returns the checkpoint's model. If the run has not stored its decisions, they are fitted."""
    if spec.probe_logits:
        probe.require_same_model(spec, run.shown)
    model = Model.of_checkpoint(spec, checkpoint, run=run)
    task, options = model.task, spec.config.decision
    about = ExportFolder(run / "export", SAVED_MODEL).about()
    is_exported = about.get("checkpoint") == checkpoint.digest
    if is_exported and Decision.parse(about["decision"]["options"]) == options:
        model.source = model.source._replace(about=about)
    if not is_fitted(task, options) or "validation" not in spec.data:
        return model
    if stored := Decisions.stored(run, checkpoint, task, options):
        model.decisions = stored
        return model

    def read(split: str) -> Examples:
        try:
            return run_data.read_run_split(run, spec, split)
        except UserError as error:
            raise UserError(
                f"{checkpoint.path}: its thresholds have not been fitted, and that takes the run's "
                "data. Let the run finish, and use its export.checkpoint; or put the data back: "
                f"{error}"
            ) from None

    log.info(f"Fitting the decisions of step {checkpoint.step} to the validation data.")
    out_of_fold = OutOfFold.stored(run) if spec.is_cross_validated else None
    model.decisions = model.fit_decisions(read("validation"), lambda: read("train"), out_of_fold)
    return model


def pretrained_network(config: ExperimentConfig, name: str, sha256: str) -> LazyNetwork:
    """Returns the backbone of `model.pretrained`, whose weights are read only if it is built."""
    weights = WeightsSource(
        name, lambda: pretrained.fetch(name).weights, sha256, is_pretrained=True
    )
    return LazyNetwork(config, outputs=1, weights=weights)


def run_around(model: Model) -> RunDirectory | None:
    """Returns the model's run. For an export, that is the run in whose own folder it lies."""
    if model.source.run:
        return model.source.run
    export = RunDirectory(model.source.path).path
    if model.source.file_bytes:
        export = os.path.dirname(export)
    is_own_folder = os.path.basename(export) in ("export", "onnx", "tflite")
    run = RunDirectory(os.path.dirname(export))
    # Someone may be allowed to read an export, and not the run around it.
    with contextlib.suppress(UserError, AccessDenied, OSError):
        if is_own_folder and run.spec().class_names == model.spec.class_names:
            return run
    return None


def _open_run(run: RunDirectory, which: PathLike | None) -> Model:
    model = None
    if which is None:
        model = open_best_so_far(run) or _run_through_its_export(run, run.spec())
    return model or open_checkpoint(run, *open_saved(run, which))


def _run_through_its_export(run: RunDirectory, spec: RunSpec) -> Model | None:
    """Opens a finished run by its export, if that is of the same weights and decisions.

    The export has the converted network, and is far smaller than a checkpoint with an optimizer.
    """
    exported = run.summary().get("export")
    if not exported or exported["checkpoint"] != spec.config.export.checkpoint:
        return None
    export = ExportFolder(run / "export", SAVED_MODEL)
    about, step = export.about(), exported["step"]
    if "checkpoint" not in about or about["checkpoint"] != run.checkpoints.digest(step):
        return None
    graph = _read_graph(export, about, task_of(spec))
    if graph is None or graph.decisions.options != spec.config.decision:
        return None
    path = run.checkpoints.path(step)
    return graph.as_model(
        spec, ModelSource(path, step, run, digest=about["checkpoint"], about=about)
    )


def _open_export(place: RunDirectory) -> Model:
    export = ExportFolder(place.path, SAVED_MODEL)
    while True:
        about = export.about()
        check_format(about.get("format"), place.shown)
        model = _model_of_export(export, about, place.shown) if about else None
        if about == export.about():  # otherwise another export has replaced it meanwhile
            break
    if model is None:
        raise UserError(
            f"{place.shown}: is damaged, or not one of our exports. Export it again, to a new "
            "folder."
        )
    # An earlier release's export does not record its features' precision, but its run may know.
    if "feature_precision" not in about and (run := run_around(model)):
        precision = run.spec().feature_precision
        model.spec = dataclasses.replace(model.spec, feature_precision=precision)
    return model


def _exported_file(place: RunDirectory) -> str | None:
    """Returns the ONNX or LiteRT file that `place` is, or whose export folder `place` is."""
    names = [f"{place.shown}/{layout.marker}" for layout, _ in _FILE_FORMATS.values()]
    # Many published models have such a file beside their weights.
    candidates = [place.shown, *names] if place.files.exists(place / ONNX.about) else [place.shown]
    for path in candidates:
        entry = place.files.entry(path) if path.endswith(tuple(_FILE_FORMATS)) else None
        if entry and not entry.is_folder:
            return path
    return None


def _open_file(path: str) -> Model:
    """Opens an ONNX or LiteRT file, by the description that was exported with it."""
    layout, runner_class = _FILE_FORMATS[os.path.splitext(path)[1]]
    folder, name = os.path.split(RunDirectory(path).path)
    export = ExportFolder(folder, layout)
    about = export.about()
    if not about:
        raise UserError(
            f"{path}: has no {layout.about} beside it, which describes its classes and its "
            "preprocessing. Copy the export's whole folder."
        )
    check_format(about["format"], path)
    data = export.read(name)
    digest = hashlib.sha256(data).hexdigest()
    if about.get("files", {}).get(layout.marker, digest) != digest:
        raise UserError(
            f"{path}: is not the file that the {layout.about} beside it describes. Export it "
            "again, to a new folder."
        )
    preprocessing = Preprocessing.stored(about["preprocessing"])
    spec = _spec_of_export(about, preprocessing, has_architecture=False)
    decisions = Decisions.described(task_of(spec), about.get("decision", {}), bank=None)
    source = ModelSource(path, about.get("step"), digest=digest, about=about, file_bytes=len(data))
    runner = runner_class(data, preprocessing, decisions)
    return ExportedModel(spec, None, decisions, source, preprocessing, runner)


def _model_of_export(export: ExportFolder, about: dict[str, Any], shown: str) -> Model | None:
    preprocessing = Preprocessing.stored(about["preprocessing"])
    # An export never makes us import its author's code, so only a built-in family is rebuilt.
    can_rebuild = "dataset" in about and about["model"] in FAMILIES
    spec = _spec_of_export(about, preprocessing, can_rebuild)
    task, digest = task_of(spec), about.get("checkpoint")
    source = ModelSource(shown, about.get("step"), digest=digest, about=about)
    if not digest:
        with contextlib.suppress(FileNotFoundError):
            source = source._replace(digest=hashlib.sha256(export.read(VARIABLES)).hexdigest())
    if can_rebuild and (graph := _read_graph(export, about, task)):
        return graph.as_model(spec, source)
    if not has_tensorflow():
        raise UserError(
            f"{shown}: this model's SavedModel needs TensorFlow. Where the run is, make an export "
            "that does not, with `classifier export RUN --format onnx`."
        )
    runner = SavedModelRunner(export.folder)
    if runner.loaded is None:
        return None
    weights = WeightsSource(shown, runner.loaded.read_weights)
    network = LazyNetwork(spec.config, task.width, weights) if can_rebuild else None
    decisions = Decisions.described(task, about.get("decision", {}), bank=None)
    return ExportedModel(spec, network, decisions, source, preprocessing, runner)


def _spec_of_export(
    about: dict[str, Any], preprocessing: Preprocessing, has_architecture: bool
) -> RunSpec:
    dataset = about.get("dataset", {}) | preprocessing.pixel_options._asdict()
    task = about.get("task", "multiclass")  # The first release had no other, and recorded none.
    keys = {"task": task, "train_dataset": dataset}
    if has_architecture:
        keys["model"] = {
            "name": about["model"],
            "model_params": about["model_params"],
            "average_flips": about["average_flips"],
            "head": about.get("head", "linear"),
        }
    return RunSpec.without_training(
        ExperimentConfig.parse(keys),
        about["class_names"],
        label_statistics=about.get("label_statistics"),
        feature_precision=about.get("feature_precision"),
    )


def _read_graph(export: ExportFolder, about: dict[str, Any], task: Task) -> ExportedGraph | None:
    """Returns None unless the export has a graph, and its model is still as it was written."""
    hashes = {name: value for name, value in about.get("files", {}).items() if name != CARD}
    if GRAPH not in hashes:
        return None
    try:
        files = {name: export.read(name) for name in (GRAPH, *SAVED_MODEL.names[1:])}
    except FileNotFoundError:
        return None
    if hashes != {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}:
        return None
    return ExportedGraph.decode(files, task)


def _open_published(name: str, classes: Sequence[str] | None) -> Model:
    published = pretrained.published(name, classes)
    spec = pretrained.spec_as_published(published)
    task, digest = task_of(spec), published.origin.sha256
    if classes:
        return _zero_shot_model(published, spec)
    weights = WeightsSource(name, lambda: published.weights, digest, is_pretrained=True)
    network = LazyNetwork(spec.config, task.width, weights)
    model = Model(spec, network, Decisions(task), ModelSource(name, digest=digest))
    if "logits/bias" not in published.weights:
        model.no_classes_reason = (
            f"{name}: has no classes of its own. Train it on yours: classifier auto DATA "
            f"--set model.pretrained={name}"
        )
        if find_family(str(spec.config.model.name)).head_from_texts:
            model.no_classes_reason = (
                f"{name}: has no classes of its own. Name yours, as in `classifier predict {name} "
                "PATH --classes cat,dog`."
            )
    return model


def _zero_shot_model(published: pretrained.Pretrained, spec: RunSpec) -> Model:
    name = published.path
    weights = WeightsSource(name, lambda: published.weights, is_pretrained=True)
    whole = LazyNetwork(spec.config, len(spec.class_names), weights)
    backbone = LazyNetwork(spec.config, 1, weights._replace(digest=published.origin.sha256))
    source = ModelSource(name, digest=published.origin.sha256)
    return ZeroShotModel(spec, whole, backbone, LinearHead.of(published.weights), source)
