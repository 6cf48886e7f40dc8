"""Show the size of the cache, or clear it.

The cache holds image features, converted networks and unpacked archives. Whatever is deleted is
made again when it is next needed.
"""

import argparse

from classifier.runtime.console import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear",
        action="store_true",
        help="delete the cache, except for archives that a running job is using",
    )
    parser.add_argument(
        "--cache_dir",
        metavar="DIR",
        help="the cache folder, if your runs set train_dataset.cache_dir (default: "
        "~/.cache/classifier)",
    )


def run(flags: argparse.Namespace) -> None:
    from classifier.data import cache, unpacked
    from classifier.inference import feature_cache, network_cache

    cache_dir = cache.folder(flags.cache_dir)
    feature_sizes = feature_cache.sizes(cache_dir)
    network_sizes = network_cache.sizes(cache_dir)
    archive_sizes = unpacked.sizes(cache_dir)
    features = f"{_mebibytes(sum(feature_sizes.values()))} of features"
    converted = f"{_mebibytes(sum(network_sizes.values()))} of converted networks"
    if not flags.clear:
        message = (
            f"holds {features} (at most {feature_cache.MOST_BYTES >> 30} GiB), {converted} (at "
            f"most {network_cache.MOST_BYTES >> 30} GiB) and "
            f"{_mebibytes(sum(archive_sizes.values()))} of unpacked archives."
        )
    else:
        for folder in feature_sizes:
            feature_cache.clear(folder)
        for path in network_sizes:
            cache.delete(path)
        deleted = [size for entry, size in archive_sizes.items() if unpacked.delete(entry)]
        message = (
            f"deleted {features}, {converted} and {_mebibytes(sum(deleted))} of unpacked archives."
        )
        if len(deleted) < len(archive_sizes):
            kept = _mebibytes(sum(archive_sizes.values()) - sum(deleted))
            message += f" Another {kept} of archives are in use or read-only, and are kept."
    print(printable(f"{cache_dir}: {message}"))


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
