"""Refits the model in a background thread, whenever labels or features have arrived."""

import logging
import threading
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from classifier.inference import spreading
from classifier.workflows.label import learning
from classifier.workflows.label.learning import Fit, Score
from classifier.workflows.label.pile import Pile
from classifier.workflows.label.snapshot import Snapshot

log = logging.getLogger(__name__)
_IDLE_SECONDS = 0.3  # The learning curve waits for this long a pause in the changes.


class Learner:
    """Holds the latest `fit` and learning `curve`. Reading them never waits."""

    def __init__(self, pile: Pile, snapshot: Callable[[], Snapshot]) -> None:
        self._pile, self._snapshot = pile, snapshot
        self.fit = Fit()
        self.curve: list[Score] = []
        self.zero_shot: dict[int, str] = {}  # an image-text model's answers, by row
        self._changed = threading.Condition()
        self._requested = self._done = 0
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="learner", daemon=True)
        self._thread.start()

    def request_fit(self) -> None:
        with self._changed:
            self._requested += 1
            self._changed.notify_all()

    def wait(self, seconds: float | None) -> Fit:
        """Returns a fit that includes every request so far, or else the latest one in time."""
        with self._changed:
            wanted = self._requested
            self._changed.wait_for(lambda: self._done >= wanted or self._is_stopped, seconds)
        return self.fit

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self._thread.join()

    def _has_work(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: self._requested > self._done or self._is_stopped, timeout
            )

    def _run(self) -> None:
        spreading.cluster(np.eye(2), 1, seed=0)  # This imports scikit-learn before it is needed.
        # The libraries' own threads would only compete with those that compute the features.
        with threadpool_limits(1):
            while self._has_work(None) and not self._is_stopped:
                try:
                    self._refit()
                except Exception:  # Labelling goes on with the earlier suggestions.
                    log.exception("the model could not be fitted.")

    def _refit(self) -> None:
        wanted = self._requested
        try:
            snapshot = self._snapshot()
            self.fit = learning.fit(snapshot, self._pile, self.zero_shot)
        finally:
            with self._changed:
                self._done = wanted
                self._changed.notify_all()
        if not self._has_work(_IDLE_SECONDS):
            self.curve = learning.learning_curve(snapshot, self._pile, self.fit)
