"""The files of annotation tools and data sets, each as a table of images and their labels."""

import collections
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

from classifier.data.sources.tables.grid import Grid, as_text, from_records
from classifier.data.split_names import standard_split
from classifier.errors import UserError

Record = dict[str, Any]
Numbered = Sequence[tuple[int, Record]]  # each with its line, or its place in the file
_COCO_KEYS = ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url")


def is_coco(whole: Any) -> bool:
    has_lists = isinstance(whole, dict) and isinstance(whole.get("images"), list)
    return has_lists and ("annotations" in whole or "categories" in whole)


def of_coco(path: str, whole: Record) -> Grid:
    """An image's labels are the categories of its annotations. Its own fields are columns too."""
    names = {each["id"]: each["name"] for each in whole.get("categories") or ()}
    annotations = [each for each in whole.get("annotations") or () if "category_id" in each]
    labels = collections.defaultdict[Any, set[str]](set)
    for each in annotations:
        if names and each["category_id"] not in names:
            raise UserError(f"{path}: lists no category {each['category_id']!r:.40}. Add it.")
        labels[each["image_id"]].add(as_text(names.get(each["category_id"], each["category_id"])))
    if strays := labels.keys() - {image["id"] for image in whole["images"]}:
        raise UserError(
            f"{path}: annotates the image {strays.pop()!r:.40}, but lists none. Add it."
        )

    def record(image: Record) -> Record:
        fields = {k: x for k, x in image.items() if k not in _COCO_KEYS and _is_plain(x)}
        label = {"label": sorted(labels[image["id"]])} if annotations else {}
        return {**fields, "id": image["id"], "path": image["file_name"], **label}

    has_boxes = any(each.get("bbox") or each.get("segmentation") for each in annotations)
    return _labelled(path, list(map(record, whole["images"])), labels_whole_images=not has_boxes)


def is_fiftyone(whole: Any) -> bool:
    is_labels = isinstance(whole, dict) and isinstance(whole.get("labels"), dict)
    return is_labels and whole.keys() <= {"classes", "labels"}


def of_fiftyone(path: str, whole: Record) -> Grid:
    """A label is an index into `classes`, a name, an object with one, or a list of those."""
    classes = dict(enumerate(whole.get("classes") or ()))

    def name(label: Any) -> Any:
        if isinstance(label, list):
            return sorted(set(map(name, label)))
        label = label["label"] if isinstance(label, dict) else label
        return classes[label] if classes and isinstance(label, int) else label

    records = [{"path": key, "label": name(label)} for key, label in whole["labels"].items()]
    return _labelled(path, records, labels_whole_images=True)


def of_cvat(path: str, data: bytes) -> Grid:
    """An image's labels are its tags; or, in a file without tags, the labels of its shapes."""
    images = list(_cvat_images(path, data))
    has_tags = any(tags for _, tags, _ in images)
    only_shapes = sum(bool(shapes and not tags) for _, tags, shapes in images)
    is_ambiguous = has_tags and 5 * only_shapes > len(images)
    splits = [standard_split(attributes.get("subset", "")) for attributes, _, _ in images]
    has_splits = all(splits)
    records = []
    for (attributes, tags, shapes), split in zip(images, splits, strict=True):
        record: Record = {"path": attributes["name"]}
        if is_ambiguous:
            record |= {"tags": sorted(tags), "shapes": sorted(shapes)}
        else:
            record["label"] = sorted(tags if has_tags else shapes)
        if has_splits:
            record["split"] = split
        records.append(record)
    grid = _labelled(path, records, labels_whole_images=has_tags)
    return dataclasses.replace(grid, label_columns=["tags", "shapes"]) if is_ambiguous else grid


def _cvat_images(path: str, data: bytes) -> Iterator[tuple[dict[str, str], set[str], set[str]]]:
    """Yields each image's attributes, the labels of its tags, and those of its shapes."""
    events = ElementTree.iterparse(io.BytesIO(data), ("start", "end"))
    if (root := next(events)[1].tag) != "annotations":
        kind = "Pascal VOC's XML" if root == "annotation" else "XML, but not CVAT's"
        raise UserError(f"{path}: is {kind}, which is not read. Write a table of paths and labels.")
    for event, element in events:
        if (event, element.tag) == ("end", "image"):
            marks = [(each.tag, each.attrib["label"]) for each in element if "label" in each.attrib]
            tags = {label for kind, label in marks if kind == "tag"}
            yield dict(element.attrib), tags, {label for kind, label in marks if kind != "tag"}
            element.clear()


def is_label_studio(records: Numbered) -> bool:
    return any(isinstance(r.get("data"), dict) and "annotations" in r for _, r in records)


def of_label_studio(path: str, tasks: Numbered) -> Grid:
    """Each annotation that counts is a row, with a column for each question."""
    answers = [(n, task, answer) for n, task in tasks for answer in _choices(task)]
    names = list(dict.fromkeys(name for *_, answer in answers for name in answer or ()))
    blank, nothing = dict.fromkeys(names), dict.fromkeys(names, ())
    flat = (
        (n, {"id": task.get("id"), **task["data"], **(blank if a is None else nothing | a)})
        for n, task, a in answers
    )
    return from_records(path, flat, label_columns=names, allows_blank=True)


def with_choices_as_lists(record: Record) -> Record:
    """Label Studio's JSON-MIN has several choices as an object."""
    return {
        key: value["choices"] if isinstance(value, Mapping) and "choices" in value else value
        for key, value in record.items()
    }


def _choices(task: Record) -> list[Record | None]:
    """Of each annotation that counts: the ground truth, or else all that were not cancelled."""
    done = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
    results = (each["result"] for each in [a for a in done if a.get("ground_truth")] or done)
    return [
        {r["from_name"]: r["value"]["choices"] for r in result if r.get("type") == "choices"}
        for result in results
    ] or [None]


def _labelled(path: str, records: list[Record], labels_whole_images: bool) -> Grid:
    if not records:
        raise UserError(f"{path}: lists no images. Export it again, with a label for each image.")
    return from_records(
        path,
        enumerate(records, 1),
        image_column="path",
        label_columns=["label"],
        allows_blank=True,
        labels_whole_images=labels_whole_images,
    )


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float)
