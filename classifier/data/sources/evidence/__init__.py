"""When the data supports two readings, stop and ask.

We cannot know every layout, but we can notice what speaks against the one that was chosen. Each
check raises a `UserError` that names its evidence, and a setting for each reading.
"""

from collections.abc import Mapping

from classifier.data.sources import items
from classifier.data.sources.context import ReadContext
from classifier.data.sources.evidence import columns, images, unused_files
from classifier.data.sources.evidence.choice import Choice
from classifier.data.sources.locating import Location

_CHECKS = (
    images.masks_among_them,
    images.namesakes_elsewhere,
    images.files_beside_shards,
    images.no_labels_found,
    images.many_unused,
    images.classes_in_sub_folders,
    images.classes_only_in_another_split,
    images.split_folders_in_training_data,
    unused_files.one_for_each_image,
    unused_files.tables_with_other_labels,
    unused_files.others_that_name_the_images,
    unused_files.warn_of_unused_splits,
    columns.two_for_the_label,
    columns.tag_taken_for_the_label,
    columns.minus_one_as_a_class,
)


def weigh(places: Mapping[str, Location], context: ReadContext) -> None:
    """Checks each path that the splits are read from. A stored run has settled all of this."""
    if context.stored:
        return
    by_split = {
        split: items.of_split(place.layout, place.split).items
        for split, place in places.items()
        if place.layout
    }
    seen = set[str]()
    for split, place in places.items():
        if (layout := place.layout) and layout.path not in seen:
            seen.add(layout.path)
            choice = Choice(split, place.source, place.is_builder_stated, layout, by_split, context)
            for check in _CHECKS if split != "unlabelled" else (images.masks_among_them,):
                check(choice)


def weigh_images(place: Location, context: ReadContext) -> None:
    """Checks data that a trained model is scored on, whose classes are known."""
    if layout := place.layout:
        by_split = {"test": items.of_split(layout, place.split).items}
        choice = Choice("test", place.source, place.is_builder_stated, layout, by_split, context)
        if masks := images.masks_in(choice):
            raise images.masks_found(
                choice, masks, "Move them out of the folder, or name a table of the photos."
            )
