"""Describes how a stored run read its data, so that a later job reads the same examples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from classifier.config.dataset import TrainDataset
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import READING_RULES, RunSpec, with_reading_rules


class RecordedSplit(NamedTuple):
    """Holds the fingerprint and the manifest that a run saved for one split."""

    fingerprint: str
    manifest: bytes


class Stored(NamedTuple):
    """Says how a stored run read its data. Ambiguous layouts are not questioned again for it."""

    # the names of the tables that the run found; None if it kept no list
    tables: Sequence[str] | None
    class_names: Sequence[str] = ()
    rules: int = READING_RULES  # the version of the reading rules
    records: Mapping[str, RecordedSplit] = {}  # by split; only for a run with earlier rules

    @classmethod
    def of(cls, run: RunDirectory, spec: RunSpec) -> "Stored":
        splits = spec.data if spec.reading_rules < READING_RULES else {}
        records = {name: RecordedSplit(spec.data[name], run.manifest(name)) for name in splits}
        return cls(spec.found_tables, spec.class_names, spec.reading_rules, records)

    @property
    def has_earlier_rules(self) -> bool:
        return self.rules < READING_RULES

    def applied_to(self, train: TrainDataset) -> TrainDataset:
        """Returns the section with the settings that reproduce the run's reading rules."""
        return with_reading_rules(self.rules, train)
