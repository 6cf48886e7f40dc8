"""Folders as they stand, with nothing weighed: for environments and unlabelled data."""

from classifier.config.dataset import Source
from classifier.data.images.formats import is_image_name
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import aside, folders
from classifier.data.sources.layouts.layout import LOOSE, Item, Layout, Split
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.split_names import standard_split


def read(source: Source, root: str, context: ReadContext) -> Layout:
    tree, splits = context.tree, dict[str | None, Split]()
    left_out, masks = aside.excluded_and_masks(root, source.folder, context)
    names = (
        [] if context.is_unlabelled and not source.split else _splits(tree, root, source, context)
    )
    for name in names or [None]:
        folder = f"{root}/{name}" if name else root
        items = folders.by_class(tree, folder)
        if context.is_unlabelled:
            items = [Item(p, within(p, folder), "", may_be_litter=True) for p in tree.files(folder)]
        splits[name] = Split(folder, items)
    images = dict.fromkeys(filter(is_image_name, tree.files(root)), LOOSE)
    return Layout(source.folder, "folders", splits, images | left_out, root=root, masks=masks)


def _splits(tree: Tree, root: str, source: Source, context: ReadContext) -> list[str | None]:
    """None if the folder holds classes."""
    inner = {name: tree.contents(f"{root}/{name}").folders for name in tree.contents(root).folders}
    usual = [name for name in inner if standard_split(name)]
    if context.is_unlabelled or (usual != list(inner) and all(len(inner[n]) < 2 for n in usual)):
        return list(inner) if source.split else []
    return [name for name in inner if inner[name]]
