"""What a stored run says about its data, so that a later job reads the same examples."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from classifier.config.dataset import TrainDataset
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import READING_RULES, RunSpec, as_read_under


class Record(NamedTuple):
    """Holds what a run has written down of one split."""

    fingerprint: str
    manifest: bytes


class Stored(NamedTuple):
    """Says how a stored run has read its data. The doubts of a first start are settled for it."""

    tables: Sequence[str] | None  # the names of those that it found; None if it kept no list
    class_names: Sequence[str] = ()
    rules: int = READING_RULES
    records: Mapping[str, Record] = {}  # by split; only of a run with earlier rules

    @classmethod
    def of(cls, run: RunDirectory, spec: RunSpec) -> "Stored":
        splits = spec.data if spec.reading_rules < READING_RULES else {}
        records = {name: Record(spec.data[name], run.manifest(name)) for name in splits}
        return cls(spec.found_tables, spec.class_names, spec.reading_rules, records)

    @property
    def has_earlier_rules(self) -> bool:
        return self.rules < READING_RULES

    def applied_to(self, train: TrainDataset) -> TrainDataset:
        return as_read_under(self.rules, train)
