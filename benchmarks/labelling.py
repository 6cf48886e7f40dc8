"""Labels a data set through the routes of `classifier label`, with its true labels as the person.

    python benchmarks/labelling.py TABLE [--seeds 20]

TABLE has `path`, `label` and `split`. The server gets the training images without their labels. A
screen has 24 images, as on the page, and labelling stops at 100 chosen images. A linear head is
then fitted to those alone, and scored on the test split. So is one on 100 random images.

The interval that the server gives is compared with the accuracy of the server's own suggestions on
all the images that are still unlabelled.
"""

import argparse
import contextlib
import csv
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

CHOSEN, SCREEN = 100, 24
COMMAND = str(Path(sys.executable).with_name("classifier"))


class Server:
    """Sends requests to a running `classifier label`."""

    def __init__(self, process: subprocess.Popen) -> None:
        assert process.stdout
        self.pid = process.pid
        self.address, _, self.token = process.stdout.readline().strip().partition("/?token=")

    def read(self, path: str, body: Any = None) -> bytes:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(
            urllib.request.Request(self.address + path, data, headers)
        ) as r:
            return r.read()

    def call(self, path: str, body: Any = None) -> Any:
        return json.loads(self.read(path, body))

    def settled_status(self) -> dict[str, Any]:
        """Waits until every image has its features, and the model knows every label."""
        while (status := self.call("/api/status"))["counts"]["pending"] or not status["is_fitted"]:
            time.sleep(0.2)
        assert not status["problems"], status["problems"]
        return status


@contextlib.contextmanager
def serving(data: Path, destination: Path, *flags: str) -> Iterator[Server]:
    command = [COMMAND, "label", str(data), "--destination", str(destination), "--port", "0"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()
            process.communicate()


def features_and_labels(table: Path) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """Returns each image's path, split, label and features, which are computed as `audit` does."""
    from classifier.data.prepared import PreparedData
    from classifier.inference.neighbours import unit
    from classifier.workflows.auto.request import Request
    from classifier.workflows.backbone import feature_config, features_of

    request = Request(str(table), 1, None, ["task=multiclass"], calibrates=False)
    splits = request.read(PreparedData())
    features = unit(features_of(feature_config(request, splits["train"]), splits))
    rows = [(split, each, row) for split, each in splits.items() for row in range(len(each))]
    paths = [examples.path(row) for _, examples, row in rows]
    labels = np.array([examples.label_text(row) for _, examples, row in rows])
    return paths, np.array([split for split, _, _ in rows]), labels, features


def label_until_enough(server: Server, truth: dict[str, str]) -> tuple[list[str], list[str]]:
    """Returns the paths of the chosen images, and of the random ones that were mixed in."""
    chosen, random = list[str](), list[str]()
    while len(chosen) < CHOSEN:
        cards = server.call(f"/api/next?count={SCREEN}")
        wanted = [card for card in cards if not card["is_random"]][: CHOSEN - len(chosen)]
        mixed_in = [card for card in cards if card["is_random"]]
        labels = [{"id": card["id"], "label": truth[card["path"]]} for card in wanted + mixed_in]
        server.call("/api/labels", labels)
        chosen += [card["path"] for card in wanted]
        random += [card["path"] for card in mixed_in]
    return chosen, random


def accuracy_of_suggestions(server: Server, truth: dict[str, str], count: int) -> float:
    pages = (f"/api/browse?view=unlabelled&count=500&offset={n}" for n in range(0, count, 500))
    cards = [card for page in pages for card in server.call(page)["images"]]
    return float(np.mean([card["suggestion"] == truth[card["path"]] for card in cards]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    flags = parser.parse_args()
    paths, splits, labels, features = features_and_labels(flags.table)
    truth, row_of = (
        dict(zip(paths, labels.tolist(), strict=True)),
        {p: i for i, p in enumerate(paths)},
    )
    pile = [path for path, split in zip(paths, splits, strict=True) if split == "train"]

    def test_accuracy(labelled: list[str]) -> float:
        rows = [row_of[path] for path in labelled]
        centred = features - features[rows].mean(0)
        centred /= np.sqrt(np.square(centred[rows]).sum(1).mean())
        head = LogisticRegression(C=30, class_weight="balanced", max_iter=500)
        head.fit(centred[rows], labels[rows])
        return 100 * head.score(centred[splits == "test"], labels[splits == "test"])

    scores, held, ratios = [], 0, []
    for seed in range(flags.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(scratch, "pile.csv")
            with data.open("w") as file:
                csv.writer(file).writerows([("path", "label"), *((path, "") for path in pile)])
            with serving(data, Path(scratch, "labels.csv"), "--set", f"seed={seed}") as server:
                server.settled_status()
                chosen, random = label_until_enough(server, truth)
                status = server.settled_status()
                true = accuracy_of_suggestions(server, truth, status["counts"]["open"])
        shown = status["accuracy"]
        low, high = shown["interval"]
        wilson = binomtest(shown["correct"], shown["examples"]).proportion_ci(method="wilson")
        held += low <= true <= high
        ratios.append((high - low) / (wilson.high - wilson.low))
        shuffled = np.random.default_rng(seed).permutation(pile).tolist()
        sets = (chosen, shuffled[:CHOSEN], chosen + random, shuffled[: CHOSEN + len(random)])
        scores.append([test_accuracy(each) for each in sets])
        print(
            f"seed {seed}: {np.round(scores[-1], 1)}; shown {low:.1%} to {high:.1%} from "
            f"{shown['examples']} images, true {true:.1%}",
            flush=True,
        )
    titles = ("100 chosen", "100 random", "chosen with the sample", "as many random")
    for count in dict.fromkeys((min(5, flags.seeds), flags.seeds)):
        means = np.mean(scores[:count], 0)
        print(
            f"{count} seeds:",
            ", ".join(f"{t} {m:.1f}%" for t, m in zip(titles, means, strict=True)),
        )
    print(
        f"{held} of {flags.seeds} intervals held; the widest is {max(ratios):.2f} times Wilson's."
    )


if __name__ == "__main__":
    from classifier.runtime.startup import prepare_environment

    prepare_environment()
    main()
