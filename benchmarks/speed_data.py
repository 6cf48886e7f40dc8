"""The data that the speed benchmarks make of a folder of photos."""

import io
import random
import shutil
import sys
from pathlib import Path

from PIL import Image

SIZE = (500, 375)  # ImageNet's most common
STREAMED = 10_000  # more than one window of the records that are shuffled
_STREAMED_SIZE = (64, 64)


def photos_in(folder: Path) -> list[Path]:
    return sorted(f for f in folder.resolve().glob("*/*") if f.suffix.lower() in (".jpg", ".jpeg"))


def prepare(photo_dir: Path, work: Path, train_images: int, validation_images: int) -> None:
    photos = photos_in(photo_dir)
    random.Random(0).shuffle(photos)
    classes = sorted({photo.parent.name for photo in photos})
    for index, photo in enumerate(photos):
        split = "val" if index < len(photos) // 10 else "train"
        link = work / "photos" / split / photo.parent.name / photo.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photo)
    large = [_resized(photo, SIZE) for photo in photos[:train_images]]
    small = [_resized(photo, _STREAMED_SIZE) for photo in photos]

    def examples(count: int, jpegs: list[bytes] = large) -> list[tuple[bytes, int]]:
        """The labels take turns, so that even a few images have every class."""
        return [(jpegs[index % len(jpegs)], index % len(classes)) for index in range(count)]

    for folder, split, count in (
        ("train", "train", train_images),
        ("val", "validation", validation_images),
    ):
        _write_records(work / f"records/{split}-00000-of-00001", examples(count))
        for index, (jpeg, label) in enumerate(examples(count)):
            path = work / f"large/{folder}/{label}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jpeg)
    _write_records(work / "streamed/train-00000-of-00001", examples(STREAMED, small))


def _resized(photo: Path, size: tuple[int, int]) -> bytes:
    Image.open(photo).convert("RGB").resize(size).save(jpeg := io.BytesIO(), "JPEG", quality=95)
    return jpeg.getvalue()


def _write_records(path: Path, examples: list[tuple[bytes, int]]) -> None:
    import tensorflow as tf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path)) as shard:
        for jpeg, label in examples:
            record = tf.train.Example()
            record.features.feature["image/encoded"].bytes_list.value.append(jpeg)
            record.features.feature["image/class/label"].int64_list.value.append(label + 1)
            shard.write(record.SerializeToString())


if __name__ == "__main__":
    source, folder, *counts = sys.argv[1:]
    stamp, wanted = Path(folder, "made-from"), f"{Path(source).resolve()} {counts}"
    if not stamp.exists() or stamp.read_text() != wanted:
        shutil.rmtree(folder, ignore_errors=True)
        prepare(Path(source), Path(folder), *map(int, counts))
        stamp.write_text(wanted)
