"""Joins the store, the table, the model and the background jobs of one labelling project."""

import functools
import os
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import PIXEL_KEYS
from classifier.config.suggesting import as_flags
from classifier.data import catalog
from classifier.data.label_table import TAG_SEPARATOR
from classifier.data.sources.labels import hints
from classifier.data.sources.layouts.tree import within
from classifier.errors import UserError
from classifier.inference import zero_shot
from classifier.text import count_images
from classifier.workflows.auto.request import Request
from classifier.workflows.label import jobs, learning
from classifier.workflows.label.background import Job
from classifier.workflows.label.database import Database
from classifier.workflows.label.destination import Destination
from classifier.workflows.label.learner import Learner
from classifier.workflows.label.pile import Pile
from classifier.workflows.label.snapshot import Snapshot, take_snapshot
from classifier.workflows.label.store import Entry, Store

FEWEST_TO_AUDIT = 20
FEWEST_SAMPLE_TO_FILL = 20
# A larger table is written in the background: in a pause between changes, or once it is old.
_MAX_ROWS_WRITTEN_AT_ONCE = 2000
_PAUSE_SECONDS = 2
_MAX_TABLE_AGE_SECONDS = 60
_HOUSEKEEPING_SECONDS = 0.5
_FIRST_SCREENS = 200  # images, whose features come before all others
_ZERO_SHOT_IMAGES = 120


class Project:
    """Holds everything that the routes act on. Its methods may be called from any thread."""

    def __init__(
        self,
        request: Request,
        images: catalog.Catalog,
        database: Database,
        destination: str,
        classes: Sequence[str],
        ray_address: str | None = None,
    ) -> None:
        self._ray_address = ray_address
        self.request, self.store = request, Store(database)
        if database.get("image_dir", images.image_dir) != images.image_dir:
            raise UserError(
                f"{destination}: holds the labels of other data, whose paths start elsewhere. "
                "Choose another --destination."
            )
        database.put("image_dir", images.image_dir)
        # The token outlives a restart, so that an open page can send what it has kept.
        self.token: str = database.get("token") or secrets.token_urlsafe(24)
        database.put("token", self.token)
        base = images.root if images.image_dir else os.path.dirname(destination)
        self.pile = Pile(images, self.store, base)
        self.pile.import_given_labels(classes)
        database.put("classes", classes)
        self.destination = Destination(destination, self.store, self.pile)
        self.suspects: list[jobs.Suspect] | None = None  # None until an audit has ended
        self.zero_shot_names: tuple[str, ...] = ()  # the classes of the last zero-shot answers
        self._wants_audit = False
        self.jobs: dict[str, Job] = {}
        self._snapshot: tuple[object, Snapshot] | None = None
        self._snapshot_lock, self._starting = threading.Lock(), threading.Lock()
        self._changed_at = 0.0
        self._is_closing = threading.Event()
        self._housekeeper = threading.Thread(target=self._keep_house, daemon=True)

    def __enter__(self) -> "Project":
        """Starts the background work."""
        self.learner = Learner(self.pile, self.snapshot)
        self.destination.sync()
        self._start_features()
        snapshot = self.snapshot()
        if self.may_use_zero_shot(snapshot) and zero_shot.is_downloaded():
            self.start_zero_shot()
        self._wants_audit = snapshot.state_counts["person"] >= FEWEST_TO_AUDIT
        self._housekeeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing.set()
        self._housekeeper.join()
        for job in self.jobs.values():
            job.stop()
        self.learner.stop()
        self.destination.sync()

    def snapshot(self) -> Snapshot:
        with self._snapshot_lock:
            typed_cells = self.destination.typed_cells
            version = (self.store.version, int(self.pile.is_unreadable.sum()), id(typed_cells))
            if not self._snapshot or self._snapshot[0] != version:
                self._snapshot = version, take_snapshot(self.store, self.pile, typed_cells)
            return self._snapshot[1]

    def read_table_edits(self) -> None:
        """Reads any edit of the table now, so that it cannot later override a newer label."""
        if self.destination.was_edited():
            self.destination.sync()

    def note_change(self) -> None:
        """Brings the table and the model up to date, after the store has saved a change."""
        self._changed_at = time.monotonic()
        if len(self.store.entries) <= _MAX_ROWS_WRITTEN_AT_ONCE:
            self.destination.sync()
        self.learner.request_fit()

    def wait_for_features(self, count: int, seconds: float) -> None:
        """Waits until that many images have features, or until no more will come."""
        deadline = time.monotonic() + seconds
        while self.jobs["features"].is_running and self.pile.is_encoded.sum() < count:
            if time.monotonic() > deadline:
                return
            time.sleep(0.05)

    def label_the_rest(self, is_wanted: bool) -> None:
        """Replaces the model's labels with its current answers, or else removes them."""
        fit, snapshot, pile = self.learner.wait(None), self.snapshot(), self.pile
        has_own_validation = bool(np.any(pile.splits == "validation"))
        answers: dict[int, learning.Labels] = {}
        if is_wanted:
            if not fit.head:
                raise UserError("Label some images of at least two classes first.")
            if len(snapshot.sample) < FEWEST_SAMPLE_TO_FILL and not has_own_validation:
                raise UserError(
                    f"The random sample needs {FEWEST_SAMPLE_TO_FILL} labels first, and has "
                    f"{len(snapshot.sample)}. Label a screen in the Measure view."
                )
            rows = np.flatnonzero(snapshot.is_open & pile.is_encoded).tolist()
            by_row = [each for part in pile.feature_chunks() for each in fit.head.answers(part)]
            answers = {row: by_row[row] for row in rows}
        # These labels carry what the head has learnt, so only images that it never saw may score a
        # model that is trained on them. A class has to be trained on, to be in that split at all.
        learnt = set(fit.head.names if fit.head else ())
        unseen = [
            pile.ids[row]
            for row in snapshot.sample.tolist()
            if learnt.issuperset(snapshot.entries[row].labels) and not has_own_validation
        ]
        store = self.store
        with store.lock:
            if store.version != fit.version:
                raise UserError("The labels have just changed. Try again.")
            entries: dict[int, Entry | None] = {
                pile.ids[row]: None
                for row, each in snapshot.entries.items()
                if each.state == "model"
            }
            entries |= {pile.ids[row]: Entry("model", labels) for row, labels in answers.items()}
            verb = "the model's labelling of" if is_wanted else "removing the model's labels of"
            if entries:
                store.apply(f"{verb} {count_images(len(entries))}", entries, unseen=unseen)

    def auto_command(self) -> str:
        """Returns the command that trains on the table."""
        keys: dict[str, object] = {}
        vocabulary = self.store.vocabulary
        if vocabulary.has_tags:
            keys["train_dataset.label_separator"] = TAG_SEPARATOR
        elif hints.of_texts(vocabulary.names, may_be_tags=True):
            keys["task"] = "multiclass"
        if image_dir := self.pile.catalog.image_dir:
            keys["train_dataset.image_dir"] = image_dir
        if any(self.pile.groups):
            keys["train_dataset.group_column"] = "group"
        dataset = self.request.base.train_dataset.to_dict()
        for key in (*PIXEL_KEYS, "cache_dir"):
            if self.request.states(f"train_dataset.{key}"):
                keys[f"train_dataset.{key}"] = dataset[key]
        table = within(self.destination.path, os.getcwd())
        table = f"./{table}" if table.startswith("-") else table
        return f"classifier auto {shlex.quote(table)} {as_flags(keys)}".rstrip()

    def may_use_zero_shot(self, snapshot: Snapshot) -> bool:
        """Tells whether there are class names, and too few labels to suggest from."""
        has_names = len(snapshot.vocabulary.names) > 1 and not self.pile.suggestions
        return has_names and learning.needs_hints(snapshot) and not snapshot.state_counts["model"]

    def start_zero_shot(self) -> None:
        """Starts to answer for the first open images. It downloads the model if it has to."""
        snapshot = self.snapshot()
        if not self.may_use_zero_shot(snapshot):
            raise UserError("Class names help only with two or more classes, and few labels.")
        files = self._files(snapshot.next_random[:_ZERO_SHOT_IMAGES])

        def take(answers: dict[int, str]) -> None:
            self.learner.zero_shot = self.learner.zero_shot | answers
            self.learner.request_fit()

        work = functools.partial(jobs.answer_zero_shot, files, snapshot.vocabulary.names)
        self._start("zero_shot", work, take)
        self.zero_shot_names = snapshot.vocabulary.names

    def request_audit(self) -> None:
        """Asks for an audit, which starts once the labelled images have their features."""
        if self.snapshot().state_counts["person"] < FEWEST_TO_AUDIT:
            raise UserError(f"Label at least {FEWEST_TO_AUDIT} images first.")
        self._wants_audit = True

    @property
    def is_auditing(self) -> bool:
        job = self.jobs.get("audit")
        is_waiting = self._wants_audit and not self.jobs["features"].problem
        return is_waiting or bool(job and job.is_running)

    def _start_audit_if_ready(self) -> None:
        snapshot, pile = self.snapshot(), self.pile
        rows = [row for row, entry in snapshot.entries.items() if entry.state == "person"]
        rows = sorted((row for row in rows if not pile.is_unreadable[row]), key=pile.name)
        choice = self._encoder_choice()
        if not (choice and pile.is_encoded[rows].all()):
            return
        labels = [snapshot.entries[row].labels for row in rows]
        has_tags = snapshot.vocabulary.has_tags
        labelled = jobs.Labelled(labels, pile.splits[rows], pile.groups[rows], has_tags)
        if rows:
            work = functools.partial(
                jobs.audit_labels, self._files(np.array(rows)), labelled, choice
            )
            self._start("audit", work, functools.partial(setattr, self, "suspects"))
        self._wants_audit = False

    def _start_features(self) -> None:
        """Starts on the images that were read before, then the first screens and the labelled."""
        pile = self.pile
        is_later = np.ones(len(pile), bool)
        is_later[pile.queue[:_FIRST_SCREENS] if len(pile.queue) else slice(_FIRST_SCREENS)] = False
        is_unlabelled = np.ones(len(pile), bool)
        is_unlabelled[list(self.snapshot().entries)] = False
        order = np.lexsort((is_later & is_unlabelled, is_later, pile.facts["channels"] == 0))

        def take(result: jobs.EncoderChoice | jobs.Encoded) -> None:
            if isinstance(result, jobs.EncoderChoice):
                self.store.database.put("encoder", result)
            else:
                pile.add(*result)
                self.learner.request_fit()

        files, choice = self._files(order), self._encoder_choice()
        work = functools.partial(jobs.compute_features, files, choice, self._ray_address)
        self._start("features", work, take)

    def _encoder_choice(self) -> jobs.EncoderChoice | None:
        stored = self.store.database.get("encoder")
        return jobs.EncoderChoice(*stored) if stored else None

    def _files(self, rows: np.ndarray) -> jobs.Files:
        paths = [self.pile.paths[row] for row in rows.tolist()]
        return jobs.Files(self.request, rows, paths, self.pile.facts[rows])

    def _start(
        self, name: str, work: Callable[[], Iterator[Any]], take: Callable[[Any], None]
    ) -> None:
        with self._starting:
            if name not in self.jobs or not self.jobs[name].is_running:
                self.jobs = self.jobs | {name: Job(work, take)}

    def _keep_house(self) -> None:
        """Reads edits of the table, writes a large table, and starts an audit that is due."""
        synced_at = time.monotonic()
        while not self._is_closing.wait(_HOUSEKEEPING_SECONDS):
            now = time.monotonic()
            if now - self._changed_at > _PAUSE_SECONDS or now - synced_at > _MAX_TABLE_AGE_SECONDS:
                self.destination.sync()
                synced_at = now
            if self.store.version != self.learner.fit.version:
                self.learner.request_fit()
            answering = self.jobs.get("zero_shot")
            if answering and answering.is_running and not learning.needs_hints(self.snapshot()):
                answering.stop()
            if self._wants_audit:
                self._start_audit_if_ready()
