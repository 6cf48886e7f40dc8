"""Rewrites a folder of photos as each other kind of source."""

from pathlib import Path

import tensorflow as tf


def photos_in(folder):
    """Returns each photo's path and class id, and the class names."""
    names = sorted(path.name for path in Path(folder).iterdir())
    paths = sorted(Path(folder).glob("*/*"))
    return [(path, names.index(path.parent.name)) for path in paths], names


def example(**features):
    def feature(value):
        if isinstance(value, int):
            return tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))

    features = tf.train.Features(feature={key: feature(value) for key, value in features.items()})
    return tf.train.Example(features=features).SerializeToString()


def write_shards(prefix, records, shards=2, compression=""):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    size = -(-len(records) // shards)
    for shard in range(shards):
        with tf.io.TFRecordWriter(f"{prefix}-{shard:05d}-of-{shards:05d}", compression) as writer:
            for record in records[shard * size : (shard + 1) * size]:
                writer.write(record)


def write_records(
    folder, prefix, first=0, named=False, keys=("image/encoded", "image/class/label"), **options
):
    photos, names = photos_in(folder)
    records = [
        example(
            **{keys[0]: path.read_bytes(), keys[1]: label + first},
            **{"image/class/text": names[label].encode()} if named else {},
        )
        for path, label in photos
    ]
    write_shards(prefix, records, **options)


def write_table(splits, table):
    rows = [
        f"{path},{path.parent.name},{split}"
        for split, folder in splits.items()
        for path, _ in photos_in(folder)[0]
    ]
    Path(table).write_text("\n".join(["path,label,split", *rows]))


def write_tfds(splits, data_dir, monkeypatch):
    """Prepares the folders as the TFDS data set `photos`, and returns its builder."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    monkeypatch.setattr(gcs_utils, "_is_gcs_disabled", True)
    names = photos_in(splits["train"])[1]
    with tfds.core.registered.skip_registration():

        class Photos(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            pkg_dir_path = Path(data_dir)

            def _info(self):
                features = {
                    "photo": tfds.features.Image(),
                    "kind": tfds.features.ClassLabel(names=names),
                }
                return tfds.core.DatasetInfo(
                    builder=self, features=tfds.features.FeaturesDict(features)
                )

            def _split_generators(self, manager):
                return {split: self._generate_examples(folder) for split, folder in splits.items()}

            def _generate_examples(self, folder):
                for path, _ in photos_in(folder)[0]:
                    yield str(path), {"photo": str(path), "kind": path.parent.name}

    builder = Photos(data_dir=data_dir)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder
