"""Whether folders are splits or classes, and which split each image is in."""

from collections.abc import Iterable

from classifier.config.dataset import Source
from classifier.config.suggesting import as_flags
from classifier.data.account import MARKED_UNLABELLED, UNLABELLED_TEST
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import folders, unlabelled
from classifier.data.sources.layouts.labelling import Readings
from classifier.data.sources.layouts.layout import (
    NO_LABEL,
    OTHER_SPLIT,
    Item,
    Layout,
    Split,
    Subset,
    two_fit,
)
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree
from classifier.data.split_names import SPLIT_NAMES, split_of_folder, standard_split
from classifier.errors import UserError, listing


def are_splits(tree: Tree, top: str, key: str, usual: list[str], readings: Readings) -> bool:
    """A split's name is a class only beside names that are not splits."""
    kinds = {split_of_folder(name) for name in usual}
    labelled = [name for name in usual if len(readings[name].classes) > 1]
    rest = [name for name in readings if name and name not in usual]
    others = [n for n in rest if not (folders.are_holders([n]) or folders.is_for_prediction(n))]
    if not labelled:
        is_one_word = len(kinds) < len(usual) and not any(map(_is_only_a_split, usual))
        return not is_one_word and (not others or len(kinds) > len(others))  # as `steam_train`
    if not others:
        return True
    classes = {name: set(map(comparable, reading.classes)) for name, reading in readings.items()}
    if any(classes[name] & set(map(comparable, others)) for name in labelled):
        return False  # cat, dog and test/cat
    if any(classes[a] & classes[b] for a in labelled for b in readings if a != b):
        return True
    unused = sum(len(tree.images(f"{top}/{n}")) for n in others if readings[n].setting != "tables")
    is_few = unused <= len(tree.images(top)) / 10
    if not unused or is_few == (len(others) == 1):
        return is_few
    inner = listing(sorted(readings[labelled[0]].classes), 4)
    raise two_fit(
        top,
        key,
        {
            f"as the classes {listing(sorted(map(str, readings)), 4)}": "layout=class_folders",
            f"as {inner} in {labelled[0]}, without {listing(others, 4)}": "layout=split_folders",
        },
    )


def _is_only_a_split(name: str) -> bool:
    return split_of_folder(name.rpartition("_")[0] or name) is not None


def assembled(
    layout: Layout, source: Source, subsets: Iterable[Subset], context: ReadContext
) -> Layout:
    """Gives the layout its splits. One without any label is unused."""
    splits = _by_split(_without_unlabelled(layout, list(subsets), context), source.split)
    for name in sorted(splits, key=lambda name: name or ""):
        items, reason = splits[name].items, OTHER_SPLIT
        is_free, first = context.is_unlabelled or name is None, items[0]
        if not (is_free or any(item.label for item in items)):
            reason = UNLABELLED_TEST if standard_split(name or "") == "test" else NO_LABEL
        elif (
            first.table
            and first.split == name
            and not (is_free or source.split or standard_split(name or ""))
        ):
            raise _unknown_split(first, layout, splits)
        else:
            layout.splits[name] = splits[name]
        layout.images |= {item.path: reason for item in items if item.path in layout.images}
    return layout


def _unknown_split(item: Item, layout: Layout, splits: dict[str | None, Split]) -> UserError:
    """Returns the error for an item whose split has no usual name, with settings that read it."""
    # The split may come from another table than the one that gives the label.
    rows = (row for table in layout.listed for row in table.items)
    row = next((x for x in rows if (x.path, x.split) == (item.path, item.split)), item)
    assert row.table
    problem = (
        f"{row.table.place(row.row)}: the split {item.split!r} is not train, validation or test."
    )
    if not item.split:
        return UserError(f"{problem} Fill in the cell.")
    names = sorted(filter(None, splits))
    roles = {role: name for name in names if (role := standard_split(name))}
    unknown = [name for name in names if not standard_split(name)]
    if "train" not in roles:
        roles["train"] = max(unknown, key=lambda name: len(splits[name].items))
        unknown.remove(roles["train"])
    roles |= zip([role for role in SPLIT_NAMES if role not in roles], unknown, strict=False)
    sizes = listing(f"{name!r} ({len(splits[name].items):,} images)" for name in names)
    flags = as_flags(
        {f"{role}_dataset.split": roles[role] for role in SPLIT_NAMES if role in roles}
    )
    return UserError(
        f"{problem} The splits are {sizes}. Rename them in the table, or say which split each "
        f"dataset reads, as in:\n  {flags}"
    )


def _without_unlabelled(
    layout: Layout, subsets: list[Subset], context: ReadContext
) -> list[Subset]:
    """Leaves out the images whose folder or value says that they have no label."""
    labels = {item.label for subset in subsets for item in subset.items}
    marks = unlabelled.among(labels, context, layout.has_coded_labels) & labels
    if context.is_unlabelled or not marks:
        return subsets
    for item in (item for subset in subsets for item in subset.items if item.label in marks):
        if item.path in layout.images:
            layout.images[item.path] = MARKED_UNLABELLED
    return [
        each._replace(items=[x for x in each.items if x.label not in marks]) for each in subsets
    ]


def _by_split(subsets: list[Subset], stated: str | None) -> dict[str | None, Split]:
    """Beside any split, the items without one are for training."""
    keys = dict[str | None, str | None]()  # so that a table's `train` joins the folder `Training`
    for name, _, items in subsets:
        if name and any(item.split is None for item in items):
            usual = split_of_folder(name) or name
            keys[name] = name if name == stated or standard_split(name) or usual in keys else usual
            keys.setdefault(usual, keys[name])
    splits = dict[str | None, Split]()
    for name, origin, items in subsets:
        for item in items:
            its = name if item.split is None else item.split
            if (its := keys.get(its, its)) not in splits:
                table = None if item.may_be_litter else item.table
                splits[its] = Split(table.grid.path if table else origin, [])
            splits[its].items.append(item)
    if None in splits and len(splits) > 1:
        origin, items = splits.pop(None)
        splits.setdefault(keys.get("train", "train"), Split(origin, [])).items.extend(items)
    return splits
