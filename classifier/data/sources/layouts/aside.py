"""Sets files aside before a layout is worked out, so that they count for nothing in it."""

from classifier.data.account import EXCLUDED, MASKS, THUMBNAILS
from classifier.data.images.formats import is_image_name
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import masks


def excluded(folder: str, data_dir: str, context: ReadContext) -> dict[str, str]:
    """Sets aside the images that a pattern of `exclude` matches. Returns them, with that reason."""
    rules = context.rules
    images = filter(is_image_name, context.tree.files(folder)) if rules.has_patterns else ()
    found = [path for path in images if rules.matches_pattern(path, data_dir)]
    context.tree.set_aside(found)
    return dict.fromkeys(found, EXCLUDED)


def excluded_and_masks(
    folder: str, data_dir: str, context: ReadContext
) -> tuple[dict[str, str], list[masks.Masks]]:
    """Also sets aside the masks that are called so. Returns the others too, which are a doubt."""
    reasons = excluded(folder, data_dir, context)
    found = masks.find(context.tree.images(folder), folder, only_called_masks=bool(context.stored))
    for each in found:
        if each.is_certain:
            reasons |= dict.fromkeys(each.paths, MASKS if each.role == "masks" else THUMBNAILS)
    context.tree.set_aside(reasons)
    return reasons, [each for each in found if not each.is_certain]
