"""Converted images and unpacked shards, named by their source's content.

Any number of jobs may share the folder, and be killed: an entry is written under a name of the
writer's own and then renamed, and all writers of one entry write the same bytes.
"""

import os
import uuid
from collections.abc import Iterable

from classifier.errors import UserError
from classifier.runtime.files import files_at, is_remote

_SETTINGS = "v1"  # changes whenever the same source would give another entry


def entry_path(folder: str, digest: int, ending: str) -> str:
    return f"{folder}/{_SETTINGS}/{digest >> 56:02x}/{digest:016x}{ending}"


def put(path: str, chunks: Iterable[bytes]) -> None:
    if is_remote(path):
        files_at(path).write(path, b"".join(chunks))
        return
    partial = f"{path}.{uuid.uuid4().hex}.partial"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except OSError as error:
        if error.errno is None:  # the source's fault, not the cache's
            raise
        raise UserError(
            f"train_dataset.cache_dir: cannot write {path}: {error.strerror}. Choose another."
        ) from None
    finally:
        if os.path.exists(partial):
            os.remove(partial)
