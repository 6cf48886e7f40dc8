"""Reads each file once before training, so that a bad one is named now and not hours in."""

import concurrent.futures
import logging
import os
import time
import unicodedata
from collections.abc import Callable

import numpy as np

from classifier.data import cache, formats
from classifier.data.examples import FACTS, Examples, digest
from classifier.data.reading import Reading
from classifier.errors import UserError
from classifier.runtime.files import Entry, absolute, files_at, is_remote
from classifier.runtime.hardware import usable_cpus

log = logging.getLogger(__name__)
_CHUNK = 256
_PROGRESS_SECONDS = 5


def stamp(path: str, entry: Entry) -> int:
    return digest(os.fsencode(f"{path}:{entry.size}:{entry.modified_ns}"))


def progress(what: str, total: int) -> Callable[[int], None]:
    """Logs how far indexing has come, now and then."""
    shown_at = time.monotonic()

    def show(done: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _PROGRESS_SECONDS:
            shown_at = time.monotonic()
            log.info(f"Indexing: {done:,} of {total:,} {what}.")

    return show


def read_files(
    origin: str,
    root: str,
    names: list[str],
    classes: list[str],
    stamps: np.ndarray,
    reading: Reading,
    *,
    allows_litter: bool,
) -> Examples:
    """The images among the files `root/name`. Litter is what is no image and isn't named as one."""
    paths = np.array([os.fsencode(os.path.join(root, name)) for name in names], object)
    facts = np.zeros(len(names), FACTS)
    facts["stamp"] = stamps
    _, here, there = np.intersect1d(stamps, reading.known["stamp"], return_indices=True)
    facts[here] = reading.known[there]

    def converted_path(index: int) -> str:
        return cache.entry_path(reading.cache_dir, int(facts["digest"][index]), ".png")

    for index in np.flatnonzero(facts["is_converted"]).tolist():
        facts["channels"][index] *= files_at(reading.cache_dir).exists(converted_path(index))
    problems = _inspect_all(paths, facts, reading.cache_dir, allows_litter)
    reading.report(problems)
    for index in np.flatnonzero(facts["is_converted"]).tolist():
        paths[index] = os.fsencode(converted_path(index))
    # macOS spells an accent as two characters, and other systems as one.
    names = [unicodedata.normalize("NFC", name) for name in names]
    kept = sorted(np.flatnonzero(facts["channels"]).tolist(), key=names.__getitem__)
    spelt = {name: unicodedata.normalize("NFC", name) for name in {classes[i] for i in kept}}
    ids = {name: label for label, name in enumerate(sorted(set(spelt.values())))}
    labels = np.array([ids[spelt[classes[index]]] for index in kept], np.int32)
    return Examples(
        origin,
        tuple(ids),
        labels,
        np.array(names, object)[kept],
        facts[kept],
        paths[kept],
        ignored=len(names) - len(kept) - len(problems),
    )


def _inspect_all(
    paths: np.ndarray, facts: np.ndarray, cache_dir: str, allows_litter: bool
) -> list[str]:
    """Fills in the facts that aren't known, and returns what is wrong."""
    unread = np.flatnonzero(facts["channels"] == 0)
    show = progress("files", len(unread))

    def inspect_chunk(start: int) -> list[str]:
        problems = []
        for index in unread[start : start + _CHUNK]:
            path = os.fsdecode(paths[index])
            try:
                facts[index] = (facts["stamp"][index], *_inspect(path, cache_dir), 0, 0, 0)
            except UserError:
                raise
            except Exception as error:
                is_litter = isinstance(error, formats.NoImage | FileNotFoundError) and allows_litter
                if formats.is_image_name(path) or not is_litter:
                    problems.append(f"{path}: {getattr(error, 'strerror', None) or error}")
        show(start)
        return problems

    # Threads wait on a remote store, but on a disk they mostly wait for each other.
    threads = 32 if len(paths) and is_remote(os.fsdecode(paths[0])) else min(usable_cpus(), 8)
    with formats.pillow_prepared(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        chunks = pool.map(inspect_chunk, range(0, len(unread), _CHUNK))
        return [problem for chunk in chunks for problem in chunk]


def read_limited(path: str) -> bytes:
    files = files_at(path)
    size = files.entry(*os.path.split(absolute(path))).size
    if size > formats.MAX_FILE_BYTES:
        raise formats.NoImage(f"is over the limit of {formats.MAX_FILE_BYTES // 2**20} MiB")
    return files.read(path) if size else b""  # a pipe has no size, and would never end


def _inspect(path: str, cache_dir: str) -> tuple[int, int, int, int, bool]:
    data = read_limited(path)
    height, width, channels, converted = formats.check(data)
    if converted:
        cache.put(cache.entry_path(cache_dir, digest(data), ".png"), [converted])
    return digest(data), height, width, channels, converted is not None
