"""Decides whether folders are splits or classes, and puts each image into its split."""

from collections.abc import Iterable

from classifier.config.dataset import Source
from classifier.config.suggesting import as_flags
from classifier.data.account import MARKED_UNLABELLED, UNLABELLED_TEST
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import folders, unlabelled
from classifier.data.sources.layouts.labelling import Labellings
from classifier.data.sources.layouts.layout import (
    NO_LABEL,
    OTHER_SPLIT,
    Item,
    Layout,
    Split,
    Subset,
    ambiguous_layout_error,
)
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree
from classifier.data.split_names import SPLIT_NAMES, split_of_folder, standard_split
from classifier.errors import UserError, listing


def are_splits(
    tree: Tree, top: str, key: str, split_names: list[str], labellings: Labellings
) -> bool:
    """Tells whether the sub-folders of `top` are splits, and not classes. Raises if both fit.

    `split_names` are the sub-folders that are named as splits, and `labellings` reads every
    sub-folder as if it were a split. A name such as `train` can be a class only beside names that
    are not splits, such as `bus` and `car`.
    """
    with_classes = [name for name in split_names if len(labellings[name].classes) > 1]
    other_names = [
        name
        for name in labellings
        if name
        and name not in split_names
        and not (folders.are_generic([name]) or folders.is_for_prediction(name))
    ]
    if not with_classes:
        distinct = {split_of_folder(name) for name in split_names}
        # `bullet_train` and `steam_train` are two classes, and not two training splits.
        if len(distinct) < len(split_names) and not any(map(_starts_with_split, split_names)):
            return False
        return not other_names or len(distinct) > len(other_names)
    if not other_names:
        return True
    classes = {name: set(map(comparable, each.classes)) for name, each in labellings.items()}
    if any(classes[name] & set(map(comparable, other_names)) for name in with_classes):
        return False  # The layout is cat/, dog/ and test/cat/.
    if any(classes[a] & classes[b] for a in with_classes for b in labellings if a != b):
        return True
    unused = sum(
        len(tree.images(f"{top}/{name}"))
        for name in other_names
        if labellings[name].setting != "tables"
    )
    are_few_unused = unused <= len(tree.images(top)) / 10
    if not unused or (are_few_unused and len(other_names) == 1):
        return True
    if not are_few_unused and len(other_names) > 1:
        return False
    outer = listing(sorted(map(str, labellings)), 4)
    inner = listing(sorted(labellings[with_classes[0]].classes), 4)
    readings = {
        f"as the classes {outer}": "class_folders",
        f"as {inner} in {with_classes[0]}, without {listing(other_names, 4)}": "split_folders",
    }
    raise ambiguous_layout_error(top, key, readings)


def _starts_with_split(name: str) -> bool:
    """Tells whether a name still names a split without its last `_` part, as `train_a` does."""
    return split_of_folder(name.rpartition("_")[0] or name) is not None


def assembled(
    layout: Layout, source: Source, subsets: Iterable[Subset], context: ReadContext
) -> Layout:
    """Fills in the layout's splits from the subsets, and returns the layout.

    A split in which no image has a label is left out, and its images count as unused.
    """
    splits = _group_by_split(_without_unlabelled(layout, list(subsets), context), source.split)
    for name in sorted(splits, key=lambda name: name or ""):
        items = splits[name].items
        reason = OTHER_SPLIT
        if context.is_unlabelled or name is None:
            layout.splits[name] = splits[name]
        elif not any(item.label for item in items):
            reason = UNLABELLED_TEST if standard_split(name) == "test" else NO_LABEL
        else:
            is_from_table = items[0].table and items[0].split == name
            if is_from_table and not (source.split or standard_split(name)):
                raise _unknown_split_error(items[0], layout, splits)
            layout.splits[name] = splits[name]
        layout.images |= {item.path: reason for item in items if item.path in layout.images}
    return layout


def _unknown_split_error(item: Item, layout: Layout, splits: dict[str | None, Split]) -> UserError:
    """Returns the error for an item whose split has no usual name, with settings that read it."""
    # The split may come from another table than the label does.
    rows = (row for table in layout.found_tables for row in table.items)
    row = next((row for row in rows if (row.path, row.split) == (item.path, item.split)), item)
    assert row.table
    problem = (
        f"{row.table.place(row.row)}: the split {item.split!r} is not train, validation or test."
    )
    if not item.split:
        return UserError(f"{problem} Fill in the cell.")
    names = sorted(filter(None, splits))
    by_role = {role: name for name in names if (role := standard_split(name))}
    unknown = [name for name in names if not standard_split(name)]
    if "train" not in by_role:
        by_role["train"] = max(unknown, key=lambda name: len(splits[name].items))
        unknown.remove(by_role["train"])
    free_roles = [role for role in SPLIT_NAMES if role not in by_role]
    by_role.update(zip(free_roles, unknown, strict=False))
    keys = {f"{role}_dataset.split": by_role[role] for role in SPLIT_NAMES if role in by_role}
    sizes = listing(f"{name!r} ({len(splits[name].items):,} images)" for name in names)
    return UserError(
        f"{problem} The splits are {sizes}. Rename them in the table, or say which split each "
        f"dataset reads, as in:\n  {as_flags(keys)}"
    )


def _without_unlabelled(
    layout: Layout, subsets: list[Subset], context: ReadContext
) -> list[Subset]:
    """Leaves out the images whose folder or value says that they have no label."""
    labels = {item.label for subset in subsets for item in subset.items}
    markers = unlabelled.among(labels, context, layout.has_coded_labels) & labels
    if context.is_unlabelled or not markers:
        return subsets
    for subset in subsets:
        for item in subset.items:
            if item.label in markers and item.path in layout.images:
                layout.images[item.path] = MARKED_UNLABELLED
    return [
        subset._replace(items=[item for item in subset.items if item.label not in markers])
        for subset in subsets
    ]


def _group_by_split(subsets: list[Subset], stated_split: str | None) -> dict[str | None, Split]:
    """Groups the items by split. If any item has a split, items without one are for training."""
    # Each spelling of a split gets one key, so that a table's `train` joins the folder `Training`.
    keys = dict[str | None, str | None]()
    for name, _, items in subsets:
        if name and any(item.split is None for item in items):
            standard = split_of_folder(name) or name
            keeps_name = name == stated_split or standard_split(name) or standard in keys
            keys[name] = name if keeps_name else standard
            keys.setdefault(standard, keys[name])
    splits = dict[str | None, Split]()
    for name, origin, items in subsets:
        for item in items:
            split = name if item.split is None else item.split
            key = keys.get(split, split)
            if key not in splits:
                table = None if item.may_be_non_image else item.table
                splits[key] = Split(table.grid.path if table else origin, [])
            splits[key].items.append(item)
    if None in splits and len(splits) > 1:
        origin, items = splits.pop(None)
        splits.setdefault(keys.get("train", "train"), Split(origin, [])).items.extend(items)
    return splits
