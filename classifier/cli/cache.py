"""Show the size of the cached features, networks and unpacked archives, or delete them."""

import argparse

from classifier.runtime.console import printable


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear", action="store_true", help="delete them, except archives that a job is using"
    )
    parser.add_argument("--cache_dir", metavar="DIR", help="the runs' train_dataset.cache_dir")


def run(flags: argparse.Namespace) -> None:
    from classifier.data import cache, unpacked
    from classifier.inference import feature_cache, network_cache

    home = cache.folder(flags.cache_dir)
    folders, networks = feature_cache.sizes(home), network_cache.sizes(home)
    archives = unpacked.sizes(home)
    features = f"{_mebibytes(sum(folders.values()))} of features"
    converted = f"{_mebibytes(sum(networks.values()))} of converted networks"
    if not flags.clear:
        said = (
            f"holds {features} (at most {feature_cache.MOST_BYTES >> 30} GiB), {converted} (at "
            f"most {network_cache.MOST_BYTES >> 30} GiB) and "
            f"{_mebibytes(sum(archives.values()))} of unpacked archives."
        )
    else:
        for folder in folders:
            feature_cache.clear(folder)
        for path in networks:
            cache.delete(path)
        deleted = [size for entry, size in archives.items() if unpacked.delete(entry)]
        said = (
            f"deleted {features}, {converted} and {_mebibytes(sum(deleted))} of unpacked archives."
        )
        if len(deleted) < len(archives):
            kept = _mebibytes(sum(archives.values()) - sum(deleted))
            said += f" Another {kept} of archives are in use or read-only, and are kept."
    print(printable(f"{home}: {said}"))


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
