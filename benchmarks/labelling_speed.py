"""Measures how soon `classifier label` can be used, and how it keeps up with many images.

    python benchmarks/labelling_speed.py start PHOTO_DIR
    python benchmarks/labelling_speed.py scale [--images 100000] [--labelled 0]

`start` uses an empty feature cache, so the network is converted too. `scale` writes tiny images,
and puts stand-in features of DINOv2-small's width into the cache for them. Memory is the sum over
the server and its workers, so it needs Linux.
"""

import argparse
import csv
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from labelling import Server, serving
from PIL import Image

CLASSES, SCREENS = 10, 20


def seconds_of(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def resident_bytes(pid: int) -> int:
    """Adds up a process and its children. One that has just ended counts as 0."""
    try:
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        files = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for file in files for child in file.read_text().split()]
    except OSError:
        return 0
    return pages * os.sysconf("SC_PAGE_SIZE") + sum(map(resident_bytes, children))


def measure_start(photos: Path, scratch: Path, flags: list[str]) -> None:
    began = time.monotonic()
    with serving(photos, scratch / "labels.csv", *flags) as server:
        cards = server.call("/api/next?count=24&wait=false")
        for card in cards:
            server.read(f"/images/{card['id']}")
        print(f"The page's first 24 pictures have loaded after {time.monotonic() - began:.1f} s.")
        server.call("/api/next?count=24")
        print(f"A script has its first images after {time.monotonic() - began:.1f} s.")
        while flags and server.call(f"/api/images?id={cards[0]['id']}")[0]["suggestion"] is None:
            time.sleep(0.2)
        if flags:
            print(f"The first zero-shot suggestions come after {time.monotonic() - began:.1f} s.")
        while (counts := server.call("/api/status")["counts"])["images"] - counts["pending"] < 200:
            time.sleep(0.2)
        print(f"200 images have features after {time.monotonic() - began:.1f} s.")


def write_stand_ins(folder: Path, count: int) -> None:
    """Writes distinct images, and caches features for them that lie around ten centres."""
    from classifier.data import catalog
    from classifier.data.examples import FACTS
    from classifier.inference.feature_cache import FeatureCache
    from classifier.workflows.auto.request import Request
    from classifier.workflows.label import jobs

    random = np.random.default_rng(0)
    folder.mkdir()
    for index in range(count):
        pixels = random.integers(0, 256, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    request = Request(str(folder), 1, None, [], calibrates=False)
    paths = catalog.list_images(request.base).paths
    files = jobs.Files(request, np.arange(count), paths, np.zeros(count, FACTS))
    examples = files.read()
    encoder, _ = jobs.open_encoder(files, examples.subset(np.arange(32)), None)
    cache = FeatureCache(str(encoder.network.cache_folder), encoder.key(examples, "features"))
    centres = random.normal(0, 0.12, (CLASSES, 768))
    for rows in np.array_split(np.arange(count), count // 64):
        classes = [int(Path(paths[row]).stem) % CLASSES for row in rows]
        features = centres[classes] + random.normal(size=(len(rows), 768))
        cache.add(examples.facts["digest"][rows], features)


def label_screens(server: Server) -> str:
    saves, screens = [], []
    for _ in range(SCREENS):
        began = time.monotonic()
        cards = server.call("/api/next?count=24&wait=false")
        screens.append(time.monotonic() - began)
        labels = [
            {"id": x["id"], "label": f"c{int(Path(x['path']).stem) % CLASSES}"} for x in cards
        ]
        for part in (labels[:1], labels[1:2], labels[2:]):
            time.sleep(0.3)
            server.call("/api/status")  # as the page does
            saves.append(seconds_of(lambda part=part: server.call("/api/labels", part)))
    return "; ".join(
        f"{name}: median {1000 * np.median(each):.0f} ms, slowest {1000 * max(each):.0f} ms"
        for name, each in (("saving", saves), ("next screen", screens))
    )


def measure_scale(count: int, labelled: int, scratch: Path) -> None:
    write_stand_ins(scratch / "photos", count)
    if labelled:
        rows = ((f"photos/{i}.png", f"c{i % CLASSES}", "model") for i in range(labelled))
        with (scratch / "labels.csv").open("w") as file:
            csv.writer(file).writerows([("path", "label", "source"), *rows])
    for start in ("First start", "Second start"):
        began, peak, has_ended = time.monotonic(), [0], threading.Event()
        with serving(scratch / "photos", scratch / "labels.csv") as server:

            def watch(
                pid: int = server.pid, peak: list = peak, end: threading.Event = has_ended
            ) -> None:
                while not end.wait(0.1):
                    peak[0] = max(peak[0], resident_bytes(pid))

            threading.Thread(target=watch).start()
            address_seconds = time.monotonic() - began
            server.settled_status()
            loaded_seconds = time.monotonic() - began
            timings = label_screens(server)
            has_ended.set()
        print(
            f"{start}: usable after {address_seconds:.1f} s, all features after "
            f"{loaded_seconds:.0f} s; {timings}; peak memory {peak[0] / 1e9:.2f} GB."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("start", "scale"))
    parser.add_argument("photo_dir", type=Path, nargs="?")
    parser.add_argument("--classes", help="for `start`: also time the zero-shot suggestions")
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--labelled", type=int, default=0, help="rows that the table starts with")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
        if flags.what == "start":
            classes = ["--classes", flags.classes] if flags.classes else []
            measure_start(flags.photo_dir, Path(scratch), classes)
        else:
            measure_scale(flags.images, flags.labelled, Path(scratch))


if __name__ == "__main__":
    main()
