"""An object store behind `tf.io.gfile`'s interface: flat keys, no append, no folder rename."""

import contextlib
import io
from pathlib import Path

import tensorflow as tf


class FakeStore:
    def __init__(self):
        self.objects = {}
        self.before_change = lambda path: None

    def get_registered_schemes(self):
        return ["fake"]

    @contextlib.contextmanager
    def GFile(self, path, mode):
        if mode == "rb":
            yield io.BytesIO(self._get(path))
            return
        assert mode == "wb", "an object store cannot append"
        yield (upload := io.BytesIO())
        self.before_change(path)
        self.objects[path] = upload.getvalue()

    def exists(self, path):
        return path in self.objects or self.isdir(path)

    def isdir(self, path):
        return bool(self.listdir(path))

    def listdir(self, path):
        inside = [key[len(path) + 1 :] for key in list(self.objects) if key.startswith(f"{path}/")]
        return sorted({"".join(key.partition("/")[:2]) for key in inside})

    def makedirs(self, path):
        """There are no folders to make."""

    def rename(self, source, target, overwrite):
        assert source in self.objects, "an object store cannot rename a folder"
        self.before_change(target)
        self.objects[target] = self.objects[source]
        self.remove(source)

    def remove(self, path):
        self._get(path)
        self.before_change(path)
        del self.objects[path]

    def rmtree(self, path):
        for key in [key for key in self.objects if key.startswith(f"{path}/")]:
            self.remove(key)

    def download(self, prefix, folder):
        for key, data in self.objects.items():
            path = Path(folder, key.removeprefix(f"{prefix}/"))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return folder

    def _get(self, path):
        if path not in self.objects:
            raise tf.errors.NotFoundError(None, None, path)
        return self.objects[path]
