"""Reads each image file once before training, so that a bad file is reported at the start."""

import concurrent.futures
import os
from collections.abc import Sequence

import numpy as np

from classifier.data import cache
from classifier.data.examples import FACTS, digest
from classifier.data.images import formats
from classifier.data.images.rasters import NeedsPixelOptions
from classifier.data.sources.context import ReadContext, problem_of
from classifier.errors import RunError, UserError
from classifier.runtime.console import progress
from classifier.runtime.files import Entry, files_at, is_remote, not_found
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.stores.base import PARALLEL_REQUESTS

_FILES_PER_CHUNK = 256
_SMALL_FILE_BYTES = 16_000


def read_files(
    paths: Sequence[str], may_be_non_image: Sequence[bool], context: ReadContext
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each file's FACTS, and the path to decode: its own, or its converted PNG's.

    A file with `may_be_non_image` and no image extension is not reported if it isn't an image.
    """
    facts = np.zeros(len(paths), FACTS)
    files = files_at(paths[0] if paths else "")
    for start in range(0, len(paths), 2**16):
        batch = paths[start : start + 2**16]
        try:
            keys = (path + context.pixels.cache_key for path in batch)
            stamps = list(map(cache.stamp, keys, files.entries(batch)))
        except OSError as error:
            raise UserError(f"{error.filename}: cannot be read: {error.strerror}.") from None
        facts["stamp"][start : start + 2**16] = np.array(stamps, np.uint64)
    _, matched, known_rows = np.intersect1d(
        facts["stamp"], context.known["stamp"], return_indices=True
    )
    facts[matched] = context.known[known_rows]

    def converted_path(index: int) -> str:
        return _converted_path(int(facts["digest"][index]), facts["bits"][index], context)

    for index in np.flatnonzero(facts["is_converted"]).tolist():
        if not files_at(context.cache_dir).exists(converted_path(index)):
            facts["channels"][index] = 0  # This marks the file to be read and converted again.
    context.report(_inspect_all(paths, may_be_non_image, facts, context), len(paths))
    decoded = np.array(list(map(os.fsencode, paths)), object)
    for index in np.flatnonzero(facts["is_converted"]).tolist():
        decoded[index] = os.fsencode(converted_path(index))
    return facts, decoded


def _converted_path(key: int, bits: int, context: ReadContext) -> str:
    options = context.pixels if bits else context.pixels._replace(bit_depth=None)
    return cache.entry_path(context.cache_dir, key, f"{options.cache_key}.png")


def _inspect_all(
    paths: Sequence[str], may_be_non_image: Sequence[bool], facts: np.ndarray, context: ReadContext
) -> dict[str, str | NeedsPixelOptions]:
    """Fills in the `facts` that aren't known yet, and returns each bad image's problem."""
    unread = np.flatnonzero(facts["channels"] == 0)
    show_progress = progress("Indexing", len(unread), "files")

    threads, chunk = _threads_and_chunk([paths[i] for i in unread[:: len(unread) // 32 + 1]])

    def inspect_chunk(start: int) -> dict[str, str | NeedsPixelOptions]:
        problems = {}
        for index in unread[start : start + chunk]:
            path = paths[index]
            may_be_other_file = may_be_non_image[index] and not formats.is_image_name(path)
            try:
                facts[index] = _inspect(path, facts["stamp"][index], may_be_other_file, context)
            # These errors come from the cache, the store or the installation, not from this image.
            except (UserError, RunError, ImportError):
                raise
            except Exception as error:
                if not (
                    may_be_other_file and isinstance(error, formats.NoImage | FileNotFoundError)
                ):
                    problems[path] = problem_of(error)
        show_progress(start)
        return problems

    with formats.decoders_prepared(), concurrent.futures.ThreadPoolExecutor(threads) as pool:
        chunks = pool.map(inspect_chunk, range(0, len(unread), chunk))
        return {path: problem for problems in chunks for path, problem in problems.items()}


def _threads_and_chunk(sample_paths: list[str]) -> tuple[int, int]:
    """Chooses the number of threads, and of files in a task, from a sample of the files.

    Many threads hide a remote store's latency. On small local files they only contend.
    """
    if not sample_paths or is_remote(sample_paths[0]):
        return PARALLEL_REQUESTS, 4
    sizes = [
        entry.size if entry else 0 for entry in files_at(sample_paths[0]).entries(sample_paths)
    ]
    return min(usable_cpus(), 8) if np.mean(sizes) > _SMALL_FILE_BYTES else 1, _FILES_PER_CHUNK


def read_limited(path: str) -> bytes:
    """Reads a whole file, but refuses one that is over the size limit for images."""
    return read_with_entry(path)[0]


def read_with_entry(path: str) -> tuple[bytes, Entry]:
    """Returns the result of `read_limited`, and the file's metadata from before it was read."""
    files = files_at(path)
    if (entry := files.entry(path)) is None:
        raise not_found(path)
    if entry.size > formats.MAX_FILE_BYTES:
        raise formats.NoImage(f"is over the limit of {formats.MAX_FILE_BYTES // 2**20} MiB")
    # A pipe has no size, and reading it would never end.
    return files.read(path) if entry.size else b"", entry


def _inspect(
    path: str, stamp: int, may_be_non_image: bool, context: ReadContext
) -> tuple[int, ...]:
    """Returns the file's FACTS, and puts its converted form into the cache if it needs one."""
    data = read_limited(path)
    checked = formats.check(data, context.pixels, may_be_non_image)
    if checked.converted:
        cache.put(_converted_path(digest(data), checked.bits, context), [checked.converted])
    return checked.facts(stamp, data)
