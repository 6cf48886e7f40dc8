"""Evidence in which images there are, and where they lie."""

import collections
import logging
import os

from classifier.config.suggesting import as_flags
from classifier.data.account import EXPECTED, by_reason
from classifier.data.images.formats import is_image_name
from classifier.data.rules import exclude_file
from classifier.data.sources import unread
from classifier.data.sources.evidence.choice import Choice
from classifier.data.sources.layouts import finding, folders, masks
from classifier.data.sources.layouts.layout import is_many
from classifier.data.sources.layouts.masks import Masks
from classifier.data.sources.layouts.tree import within
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_SAMPLED_NAMES = 50


def masks_among_them(choice: Choice) -> None:
    """Those that are called masks have been left out already."""
    if not (found := masks_in(choice)):
        return
    stated = choice.context.train.exclude
    patterns = [each.kind.pattern for each in found]
    if exclude_file(choice.context.train):
        fix = f"add {listing(patterns)} to {stated}"
    else:
        earlier = [stated] if isinstance(stated, str) else list(stated or ())
        fix = as_flags({"train_dataset.exclude": [*earlier, *patterns]})
    if choice.source.layout:
        log.warning(masks_found(choice, found, f"To leave them out: {fix}"))
        return
    others = f"\n  they are images to learn from: {choice.as_it_is()}" if choice.is_guessed else ""
    raise masks_found(choice, found, f"Say what is meant:\n  they are masks: {fix}{others}")


def masks_in(choice: Choice) -> list[Masks]:
    return [each for each in choice.layout.masks if any(x in choice.labels for x in each.paths)]


def masks_found(choice: Choice, found: list[Masks], fix: str) -> UserError:
    count = sum(len(each.paths) for each in found)
    mask, photo = (within(path, choice.layout.root) for path in found[0].example)
    return UserError(
        f"{choice.layout.path}: {count:,} of its images look like the masks of others, as {mask} "
        f"does beside {photo}. {fix}"
    )


def namesakes_elsewhere(choice: Choice) -> None:
    """A named table has bare names, and a second folder has images with those too."""
    source, tree = choice.source, choice.context.tree
    items = choice.items[:: len(choice.items) // _SAMPLED_NAMES + 1]
    is_named_table = items and items[0].table and items[0].table.grid.path == choice.layout.path
    if not is_named_table or source.image_dir or source.builder not in ("csv", "folder"):
        return
    if any("/" in item.name for item in items) or not files_at(source.folder).exists(source.folder):
        return
    home, ours = os.path.dirname(choice.layout.path), {os.path.dirname(x.path) for x in items}
    stems = {os.path.splitext(item.name)[0] for item in items}
    for above in (home, os.path.dirname(home)):
        for folder in sorted(set(tree.readable_folders(above)) - ours - {home}):
            names = filter(is_image_name, tree.contents(folder).files)
            if stems <= {os.path.splitext(name)[0] for name in names}:
                is_likelier = ours != {home} and folders.are_holders([os.path.basename(folder)])
                if is_likelier or masks.look_like_masks([item.path for item in items]):
                    raise choice.stop(
                        "its names fit the images of two folders.",
                        {
                            f"those in {each}": choice.setting(image_dir=each)
                            for each in (folder, os.path.commonpath(list(ours)))
                        },
                    )


def files_beside_shards(choice: Choice) -> None:
    """Shards were recognised in a folder that holds many image files too."""
    source, path = choice.source, choice.layout.root
    if choice.layout.is_packed and not choice.is_builder_stated and files_at(path).is_folder(path):
        loose = sum(map(is_image_name, choice.context.tree.images(path)))
        if is_many(loose, loose + len(choice.items)):
            raise choice.stop(
                f"holds {choice.layout.description}, and {loose:,} image files.",
                {
                    "the shards": choice.setting(builder=source.builder),
                    "the files": choice.setting(builder="folder"),
                },
            )


def no_labels_found(choice: Choice) -> None:
    """The only class is a folder that holds all the images, so their labels are elsewhere."""
    items = choice.by_split.get("train", []) if choice.split == "train" else []
    labels = {item.label for item in items}
    if choice.is_guessed and len(labels) == 1 and items[0].may_be_litter:
        is_unread = unread.describe_labels(list(choice.labels), choice.layout.others)
        if is_unread or folders.are_holders(labels):
            raise finding.no_labels(choice.layout, choice.context.tree, "train_dataset")


def many_unused(choice: Choice) -> None:
    """A layout that leaves many images out is probably wrong."""
    layout, rules = choice.layout, choice.context.rules
    if not choice.is_guessed:
        return
    used = {item.path for items in choice.by_split.values() for item in items}
    unused = by_reason(
        (path, why)
        for path, why in layout.images.items()
        if not (path in used or why in EXPECTED or rules.is_excluded(path, layout.path))
    )
    if is_many(count := sum(map(len, unused.values())), len(layout.images)):
        lines = (f"\n  {len(paths):,} {why}: {listing(paths, 2)}" for why, paths in unused.items())
        raise UserError(
            f"{layout.path}: read by {layout.description}, {count:,} of its "
            f"{len(layout.images):,} images would go unused:{''.join(lines)}\nGive them labels "
            f"or a dataset, or go on without them: {choice.as_it_is()}"
        )


def classes_in_sub_folders(choice: Choice) -> None:
    """Every class folder holds only sub-folders, which could be the classes themselves."""
    if not choice.is_guessed or choice.split != "train" or choice.source.group_pattern:
        return
    items = [item for item in choice.by_split["train"] if item.path in choice.layout.images]
    if not (items and all(x.may_be_litter and x.name.count("/") > 1 for x in items)):
        return
    if choice.source.group_column:
        return
    inner = collections.defaultdict[str, set[str]](set)
    for item in items:
        outer, *between, _ = item.name.split("/")
        inner[outer].update(name for name in between if not folders.are_holders([name]))
    names = set[str]().union(*inner.values())
    if all(len(each) < 2 for each in inner.values()):
        return
    do_recur = 2 * len(names) <= sum(map(len, inner.values())) + len(names) // 2
    if not do_recur and folders.has_one_for_each_photo([item.name for item in items], len(inner)):
        return
    raise choice.stop(
        f"each of {listing(sorted(inner), 4)} holds only sub-folders.",
        {
            f"the classes are {listing(sorted(names), 4)}": choice.setting(
                label_pattern=folders.OWN_FOLDER
            ),
            "each sub-folder is one patient, video or the like": choice.setting(
                group_pattern=folders.TWO_FOLDERS
            ),
            "the sub-folders mean nothing": choice.as_it_is(),
        },
    )
