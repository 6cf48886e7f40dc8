"""Sets excluded images, masks and thumbnails aside, so that they do not affect the layout."""

from typing import NamedTuple

from classifier.data.account import EXCLUDED, MASKS, THUMBNAILS
from classifier.data.images.formats import is_image_name
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import derived_images
from classifier.data.sources.layouts.derived_images import DerivedImages


class SetAside(NamedTuple):
    """Holds the images that were set aside, and the images that the user has to decide about."""

    reasons: dict[str, str]  # by path
    suspects: list[DerivedImages]  # they look like masks or thumbnails, but are not named so


def set_aside_excluded(folder: str, data_dir: str, context: ReadContext) -> dict[str, str]:
    """Sets aside the images that a pattern of `exclude` matches, and returns each with a reason."""
    rules = context.rules
    if not rules.has_patterns:
        return {}
    images = filter(is_image_name, context.tree.files(folder))
    excluded = [path for path in images if rules.matches_pattern(path, data_dir)]
    context.tree.set_aside(excluded)
    return dict.fromkeys(excluded, EXCLUDED)


def set_aside_excluded_and_derived(folder: str, data_dir: str, context: ReadContext) -> SetAside:
    """Sets aside the excluded images, and the masks and thumbnails that are named as such."""
    reasons = set_aside_excluded(folder, data_dir, context)
    images = context.tree.images(folder)
    suspects = []
    for derived in derived_images.find(images, folder, only_named=bool(context.stored)):
        if derived.is_certain:
            reason = MASKS if derived.role == "masks" else THUMBNAILS
            reasons |= dict.fromkeys(derived.paths, reason)
        else:
            suspects.append(derived)
    context.tree.set_aside(reasons)
    return SetAside(reasons, suspects)
