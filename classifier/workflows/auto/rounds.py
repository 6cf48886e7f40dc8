"""Decides whether `auto` resumes the search in its folder, extends that search, or starts anew."""

import logging

from classifier.config import changes
from classifier.config.tasks import Decision
from classifier.data import manifest
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.data.stored import Stored
from classifier.errors import UserError, argument, listing
from classifier.runs.directory import AUTO, RunDirectory
from classifier.workflows.auto.record import Record
from classifier.workflows.auto.request import Request

log = logging.getLogger(__name__)
# A change to these keys only adds, removes or relabels images.
_LABEL_KEYS = ("train_dataset.corrections", "train_dataset.new_labels", "train_dataset.exclude")


def open_round(request: Request, prepared: PreparedData, restart: bool) -> tuple[Record, Splits]:
    """Reads the data, and returns the record to go on with. The run directory must be locked."""
    directory = RunDirectory(request.model_dir)
    record = None if restart else Record.read(directory)
    if directory.is_run and not (record or restart):
        raise _another_experiment(directory, "a run of `train`")
    if record and record.is_format_1 and (splits := _read_as_format_1(request, prepared, record)):
        return record, splits
    prepared.stored = None
    search_folder = RunDirectory(directory / AUTO)
    splits = request.read(prepared, search_folder.manifests())
    identity = request.identity(splits)
    if record:
        if settings := _changed_settings(record, identity):
            raise _another_experiment(directory, listing(settings))
        if record.is_format_1 or _has_other_data(record, identity):
            log.info(_describe_new_round(record, search_folder, splits))
            restart = True
    if restart:
        directory.set_aside()
    if restart or not record:
        return Record(identity, request.minutes), splits
    if request.minutes > record.minutes:
        record.winner = None
    record.minutes = request.minutes
    return record, splits


def open_round_from_names(request: Request, identity: dict[str, object], restart: bool) -> Record:
    """Returns the record with which `auto --classes` goes on. The run directory must be locked."""
    directory = RunDirectory(request.model_dir)
    record = None if restart else Record.read(directory)
    if directory.is_run and not (record or restart):
        raise _another_experiment(directory, "a run of `train`")
    if record:
        if settings := _changed_settings(record, identity):
            raise _another_experiment(directory, listing(settings))
        if not _has_other_data(record, identity) and request.minutes == record.minutes:
            return record
        log.info("The images or the minutes have changed, so a new round starts.")
    directory.set_aside()
    return Record(identity, request.minutes)


def exported_decision(directory: RunDirectory) -> Decision | None:
    """Returns the `decision` keys of the model that an earlier job has exported, if any."""
    has_export = directory.is_run and directory.summary().get("export")
    return directory.spec().config.decision if has_export else None


def warn_of_dropped_decision_keys(earlier: Decision, request: Request) -> None:
    """Names the earlier model's targets that this command leaves out, perhaps by mistake."""
    dropped = [
        f"decision.{key}"
        for key in ("precision", "recall")
        if getattr(earlier, key) and not request.states(f"decision.{key}")
    ]
    if dropped:
        log.warning(
            f"the last model was exported with {listing(dropped)}, which this command does not "
            "set. To keep such a target, pass it again with --set."
        )


def store_manifests(directory: RunDirectory, splits: Splits) -> None:
    """Stores what indexing has found, so that the next job need not read every image again."""
    search_folder = RunDirectory(directory / AUTO)
    for split, examples in splits.items():
        if (encoded := manifest.encode(examples)) != search_folder.manifest(split):
            search_folder.files.write(search_folder / f"data/{split}.npz", encoded)


def _read_as_format_1(request: Request, prepared: PreparedData, record: Record) -> Splits | None:
    """Reads the data as the record's runs did. Returns None unless that search can be finished."""
    can_finish = any(not trial.is_too_large for trial in record.trials)
    if not can_finish or request.minutes != record.minutes:
        return None
    first_run = RunDirectory(f"{request.model_dir}/{AUTO}/{record.trials[0].name}")
    if first_run.is_run:
        prepared.stored = Stored.of(first_run, first_run.spec())
    splits = request.read(prepared, first_run.manifests(), holds_out=True)
    identity = request.identity(splits)
    # Recovered data has already been verified against the first run's own record.
    has_other_data = _has_other_data(record, identity) and not splits.is_recovered
    return None if has_other_data or _changed_settings(record, identity) else splits


def _has_other_data(record: Record, identity: dict[str, object]) -> bool:
    return len(changes.differences(record.request, identity)) > len(
        _changed_settings(record, identity)
    )


def _changed_settings(record: Record, identity: dict[str, object]) -> list[str]:
    return [
        line
        for line in changes.differences(record.request, identity)
        if not (line.partition(":")[0].endswith(" data") or line.startswith(_LABEL_KEYS))
    ]


def _describe_new_round(record: Record, search_folder: RunDirectory, splits: Splits) -> str:
    if record.is_format_1:
        return "This folder holds a search by an earlier release, so a new round starts."
    changed = [
        f"{split} data: {manifest.describe_change(search_folder.manifest(split), examples)}"
        for split, examples in splits.items()
        if record.request.get(f"{split} data") != manifest.fingerprint(examples)[:16]
    ]
    details = f" The changes are in the {'; '.join(changed)}." if changed else ""
    return f"The data has changed, so a new round starts. It reuses the cached features.{details}"


def _another_experiment(directory: RunDirectory, reasons: str) -> UserError:
    return UserError(
        f"{directory.shown}: holds another experiment ({reasons}). Choose a new "
        f"{argument('model_dir')}, or use {argument('restart', True)} to move the old experiment "
        "aside. Either way, cached image features are reused."
    )
