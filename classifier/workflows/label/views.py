"""Lists the images of each view of the page, as the JSON of its cards."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from classifier.errors import UserError
from classifier.workflows.label import choosing
from classifier.workflows.label.jobs import Suspect
from classifier.workflows.label.project import Project
from classifier.workflows.label.snapshot import Snapshot
from classifier.workflows.label.store import LABELLED

View = Literal[
    "random", "class", "likely", "similar", "unlabelled", "skipped", "unusable", "model", "review"
]
Card = dict[str, Any]

_FIT_SECONDS = 0.5  # If the refit takes longer, the screen is chosen by the fit before it.
_FIRST_WAIT_SECONDS, _LATER_WAIT_SECONDS = 8, 20  # the longest waits for features
_POOL_PER_LABEL = 20
_POOL_RANGE = (200, 2000)
_REVIEW_ORDER = ("label", "leak", "duplicate", "quality", "outlier")


class Query(NamedTuple):
    """Names a view. `name` is the class of `class` and `likely`, and `like` an image's id."""

    view: View
    name: str = ""
    like: int = 0


def next_cards(project: Project, count: int, waits_for_features: bool) -> list[Card]:
    """Returns the images to label next.

    A script labels faster than features are computed. Without waiting, its images would be random.
    """
    if waits_for_features and not len(project.pile.queue):
        labels = project.snapshot().label_count
        wanted = int(np.clip(_POOL_PER_LABEL * labels, *_POOL_RANGE))
        project.wait_for_features(wanted, _LATER_WAIT_SECONDS if labels else _FIRST_WAIT_SECONDS)
    fit = project.learner.wait(_FIT_SECONDS)
    seed = project.request.base.seed
    chosen, random = choosing.choose(count, project.snapshot(), project.pile, fit, seed)
    return [
        *(card | {"is_random": False} for card in cards(project, chosen.tolist())),
        *(card | {"is_random": True} for card in cards(project, random.tolist())),
    ]


def page_of(project: Project, query: Query, offset: int, count: int) -> dict[str, Any]:
    """Returns a view's `total` number of images or findings, and one page of its `images`."""
    project.learner.wait(_FIT_SECONDS)
    snapshot = project.snapshot()
    if query.view == "review":
        suspects = open_suspects(project, snapshot)
        shown = _review_cards(project, suspects[offset : offset + count])
        return {"total": len(suspects), "images": shown}
    rows = _rows_of(project, snapshot, query)
    shown = cards(project, list(map(int, rows[offset : offset + count])))
    return {
        "total": len(rows),
        "images": [card | {"is_random": query.view == "random"} for card in shown],
    }


def cards(project: Project, rows: Sequence[int]) -> list[Card]:
    """Describes images. A label or suggestion is a name, or a list of names if there are tags."""
    pile, store = project.pile, project.store
    vocabulary = store.vocabulary

    def spelt(labels: tuple[str, ...] | None) -> Any:
        if labels is None:
            return None
        names = dict.fromkeys(map(vocabulary.current_name, labels))
        known = [name for name in names if name in vocabulary.names]
        return known if vocabulary.has_tags else next(iter(known), None)

    described = []
    for row, suggestion in zip(rows, project.learner.fit.suggestions(pile, rows), strict=True):
        entry = store.entries.get(pile.ids[row])
        state = entry.state if entry else "unlabelled"
        described.append(
            {
                "id": pile.ids[row],
                "path": pile.paths[row],
                "suggestion": spelt(pile.suggestions.get(pile.paths[row], suggestion)),
                "name": pile.name(row),
                "state": "unreadable" if pile.is_unreadable[row] else state,
                "label": spelt(entry.labels) if entry and entry.state in LABELLED else None,
            }
        )
    return described


def open_suspects(project: Project, snapshot: Snapshot) -> list[Suspect]:
    """Returns the audit's findings that nobody has looked at since."""

    def is_open(suspect: Suspect) -> bool:
        entry = snapshot.entries.get(suspect.row)
        other = entry if suspect.other_row is None else snapshot.entries.get(suspect.other_row)
        if not (entry and other and entry.state == other.state == "person"):
            return False
        return not (entry.is_reviewed and other.is_reviewed)

    suspects = filter(is_open, project.suspects or ())
    return sorted(suspects, key=lambda suspect: _REVIEW_ORDER.index(suspect.kind))


def _review_cards(project: Project, suspects: Sequence[Suspect]) -> list[Card]:
    described = []
    for kind, row, other_row, note in suspects:
        rows = [row] if other_row is None else [other_row, row]
        for each, card in zip(rows, cards(project, rows), strict=True):
            finding = {"kind": kind, "note": note, "about": project.pile.ids[row]}
            described.append(card | {"finding": finding, "split": project.pile.splits[each]})
    return described


def _rows_of(project: Project, snapshot: Snapshot, query: Query) -> Sequence[int] | np.ndarray:
    pile = project.pile
    if query.view == "random":
        return snapshot.next_random
    # No other view has the random order, or the sample would be labelled beside suggestions.
    if query.view == "unlabelled":
        rows = np.flatnonzero(snapshot.is_open).tolist()
        return sorted((row for row in rows if row not in snapshot.entries), key=pile.name)
    if query.view == "similar":
        row = pile.row_of(query.like)
        if not pile.is_encoded[row]:
            raise UserError("This image has not been analysed yet. Try again in a moment.")
        others = _open_rows_by(project, snapshot, pile.features @ pile.features[row])
        return np.concatenate([[row], others[others != row]])
    if query.view == "likely":
        return _likely_rows(project, snapshot, query.name)
    entries = snapshot.entries
    state = "person" if query.view == "class" else query.view
    rows = [row for row, entry in entries.items() if entry.state == state]
    if query.view == "class":
        rows = [row for row in rows if query.name in entries[row].labels]
    return sorted(rows, key=lambda row: (-entries[row].change, pile.paths[row]))


def _likely_rows(project: Project, snapshot: Snapshot, name: str) -> np.ndarray:
    """Ranks the open images by their probability of being of one class."""
    fit, pile = project.learner.fit, project.pile
    head = fit.hinted_head or fit.head
    if head and name in head.names:
        column = list(head.names).index(name)
        parts = pile.feature_chunks()
        scores = np.concatenate([head.probabilities(part)[:, column] for part in parts])
        return _open_rows_by(project, snapshot, scores)
    # The class's only labels may be in the random sample, which the head never sees.
    members = [row for row, entry in snapshot.entries.items() if name in entry.labels]
    members = [row for row in members if pile.is_encoded[row]]
    if not members:
        raise UserError(f"Label one image as {name} first, so that others like it can be found.")
    return _open_rows_by(project, snapshot, pile.features @ pile.features[members].mean(0))


def _open_rows_by(project: Project, snapshot: Snapshot, scores: np.ndarray) -> np.ndarray:
    """Returns the open images that have features, the highest score first."""
    rows = np.flatnonzero(snapshot.is_open & project.pile.is_encoded)
    return rows[np.argsort(-scores[rows], kind="stable")]
