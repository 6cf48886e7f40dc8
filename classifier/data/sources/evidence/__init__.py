"""Stops the start when the data could be read in two ways.

No program can know every layout, but it can notice evidence against the layout that it chose. Each
check raises a `UserError` that names its evidence, and gives a setting for each reading.
"""

from collections.abc import Mapping

from classifier.data.sources import items
from classifier.data.sources.context import ReadContext
from classifier.data.sources.evidence import class_folders, columns, images, unused_files
from classifier.data.sources.evidence.chosen_layout import ChosenLayout
from classifier.data.sources.locating import Location
from classifier.errors import UserError

# The checks run in this order, and the user sees the first that fails.
_CHECKS = (
    images.check_masks_and_thumbnails,
    images.check_second_image_folder,
    images.check_files_beside_shards,
    images.check_labels_were_found,
    images.check_unused_share,
    class_folders.check_sub_folders,
    class_folders.check_single_training_class,
    class_folders.check_split_folders_in_training_data,
    unused_files.check_sidecars,
    unused_files.check_other_columns,
    unused_files.check_unread_files,
    unused_files.warn_of_unused_splits,
    columns.check_second_label_column,
    columns.check_label_among_tags,
    columns.check_minus_one,
)
_CHECKS_OF_UNLABELLED_DATA = (images.check_masks_and_thumbnails,)


def weigh(places: Mapping[str, Location], context: ReadContext) -> None:
    """Checks each path that the splits are read from, unless a stored run has settled that."""
    if context.stored:
        return
    by_split = {
        split: items.of_split(place.layout, place.split).items
        for split, place in places.items()
        if place.layout
    }
    checked_paths = set[str]()
    for split, place in places.items():
        layout = place.layout
        if not layout or layout.path in checked_paths:
            continue
        checked_paths.add(layout.path)
        chosen = ChosenLayout(
            split, place.source, place.is_builder_stated, layout, by_split, context
        )
        for check in _CHECKS_OF_UNLABELLED_DATA if split == "unlabelled" else _CHECKS:
            check(chosen)


def check_evaluation_images(place: Location, context: ReadContext) -> None:
    """Refuses masks and thumbnails in the data that a trained model is evaluated on.

    The other checks are not needed, because the model's classes are known.
    """
    layout = place.layout
    if not layout:
        return
    by_split = {"test": items.of_split(layout, place.split).items}
    chosen = ChosenLayout("test", place.source, place.is_builder_stated, layout, by_split, context)
    if suspects := images.suspects_in_use(chosen):
        evidence = images.describe_suspects(chosen, suspects)
        raise UserError(
            f"{layout.path}: {evidence} Move them out of the folder, or name a table of the photos."
        )
