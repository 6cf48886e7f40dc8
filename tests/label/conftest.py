"""Opens labelling projects in this process, without their server or their background work."""

import os

import pytest

from classifier.workflows.label import edits
from classifier.workflows.label.command import open_project


class Labelling:
    """Has one project open at a time, and names its images by their paths within the data."""

    project = None

    def open(self, data="photos", classes=None, *overrides):
        self.close()
        self._opened = open_project(data, classes, "labels.csv", overrides)
        self.project = self._opened.__enter__()
        self.store = self.project.store
        self.project.destination.sync()
        return self.project

    def close(self):
        if self.project:
            self._opened.__exit__(None, None, None)
        self.project = None

    def id_of(self, name):
        pile = self.project.pile
        return next(pile.ids[row] for row in range(len(pile)) if pile.name(row) == name)

    def give(self, labels, key=None, syncs=True):
        """A label in brackets, such as "(skipped)", is a mark, and a list is of tags."""
        decisions = [
            edits.Decision(self.id_of(name), None, label[1:-1])
            if label[:1] == "("
            else edits.Decision(self.id_of(name), [label] if isinstance(label, str) else label)
            for name, label in labels.items()
        ]
        edits.decide(self.store, decisions, key)
        if syncs:
            self.project.destination.sync()

    def labels(self):
        """Returns each image's labels, joined, or else its mark."""
        return {
            os.path.basename(self.store.paths[image]): ";".join(entry.labels) or f"({entry.state})"
            for image, entry in self.store.entries.items()
        }


@pytest.fixture
def labelling():
    opened = Labelling()
    yield opened
    opened.close()
