"""Reads environments and unlabelled data as plain folders, without looking for other layouts."""

from classifier.config.dataset import Source
from classifier.data.images.formats import is_image_name
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import aside, folders
from classifier.data.sources.layouts.layout import LOOSE, Item, Layout, Split
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.split_names import standard_split


def read(source: Source, root: str, context: ReadContext) -> Layout:
    """Returns the layout of class folders, of split folders, or of images without labels."""
    tree = context.tree
    left_out, suspects = aside.set_aside_excluded_and_derived(root, source.folder, context)
    splits = dict[str | None, Split]()
    for name in _split_folders(tree, root, source, context) or [None]:
        folder = f"{root}/{name}" if name else root
        if context.is_unlabelled:
            paths = tree.files(folder)
            items = [Item(path, within(path, folder), "", may_be_non_image=True) for path in paths]
        else:
            items = folders.by_class(tree, folder)
        splits[name] = Split(folder, items)
    images = dict.fromkeys(filter(is_image_name, tree.files(root)), LOOSE)
    return Layout(source.folder, "folders", splits, images | left_out, root=root, suspects=suspects)


def _split_folders(tree: Tree, root: str, source: Source, context: ReadContext) -> list[str | None]:
    """Returns the names of the sub-folders that are splits, or none if they are classes."""
    if context.is_unlabelled and not source.split:
        return []
    inner = {name: tree.contents(f"{root}/{name}").folders for name in tree.contents(root).folders}
    split_names = [name for name in inner if standard_split(name)]
    are_classes = split_names != list(inner) and all(len(inner[name]) < 2 for name in split_names)
    if context.is_unlabelled or are_classes:
        return list(inner) if source.split else []
    return [name for name in inner if inner[name]]
