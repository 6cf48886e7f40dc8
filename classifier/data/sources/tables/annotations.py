"""Turns the files of COCO, FiftyOne, CVAT and Label Studio into tables of images and labels."""

import collections
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from classifier.data.sources.tables.grid import Grid, as_text, from_records
from classifier.data.split_names import standard_split
from classifier.errors import UserError

Record = dict[str, Any]
Numbered = Sequence[tuple[int, Record]]  # each record with its line, or its position in the file
_COCO_KEYS = ("id", "file_name", "width", "height", "license", "coco_url", "flickr_url")


class _CvatImage(NamedTuple):
    """Holds one `<image>` element of CVAT's XML."""

    attributes: dict[str, str]
    tags: set[str]
    shapes: set[str]  # the labels of its boxes, polygons and other shapes


def is_coco(document: Any) -> bool:
    has_lists = isinstance(document, dict) and isinstance(document.get("images"), list)
    return has_lists and ("annotations" in document or "categories" in document)


def of_coco(path: str, document: Record) -> Grid:
    """Labels each image with the categories of its annotations, and keeps its other fields."""
    names = {category["id"]: category["name"] for category in document.get("categories") or ()}
    annotations = [entry for entry in document.get("annotations") or () if "category_id" in entry]
    labels = collections.defaultdict[Any, set[str]](set)
    for annotation in annotations:
        category = annotation["category_id"]
        if names and category not in names:
            raise UserError(f'{path}: lists no category {category!r:.40}. Add it to "categories".')
        labels[annotation["image_id"]].add(as_text(names.get(category, category)))
    if unknown := labels.keys() - {image["id"] for image in document["images"]}:
        raise UserError(
            f"{path}: annotates the image {unknown.pop()!r:.40}, but does not list it. Add it to "
            '"images".'
        )

    def record(image: Record) -> Record:
        fields = {
            key: value
            for key, value in image.items()
            if key not in _COCO_KEYS and isinstance(value, str | int | float)
        }
        label = {"label": sorted(labels[image["id"]])} if annotations else {}
        return {**fields, "id": image["id"], "path": image["file_name"], **label}

    has_boxes = any(entry.get("bbox") or entry.get("segmentation") for entry in annotations)
    records = list(map(record, document["images"]))
    return _grid_of_labels(path, records, labels_whole_images=not has_boxes)


def is_fiftyone(document: Any) -> bool:
    is_labels = isinstance(document, dict) and isinstance(document.get("labels"), dict)
    return is_labels and document.keys() <= {"classes", "labels"}


def of_fiftyone(path: str, document: Record) -> Grid:
    """Reads labels that are indices into `classes`, names, objects with a name, or lists."""
    classes = dict(enumerate(document.get("classes") or ()))

    def name(label: Any) -> Any:
        if isinstance(label, list):
            return sorted(set(map(name, label)))
        label = label["label"] if isinstance(label, dict) else label
        return classes[label] if classes and isinstance(label, int) else label

    records = [{"path": key, "label": name(label)} for key, label in document["labels"].items()]
    return _grid_of_labels(path, records, labels_whole_images=True)


def of_cvat(path: str, data: bytes) -> Grid:
    """Labels each image with its tags, or with its shapes' labels if the file has no tags.

    If over a fifth of the images have only shapes and others have tags, either could be meant. The
    grid then has the columns `tags` and `shapes`, so that the user has to choose.
    """
    images = list(_cvat_images(path, data))
    has_tags = any(image.tags for image in images)
    only_shapes = sum(bool(image.shapes and not image.tags) for image in images)
    is_ambiguous = has_tags and 5 * only_shapes > len(images)
    splits = [standard_split(image.attributes.get("subset", "")) for image in images]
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
    grid = _grid_of_labels(path, records, labels_whole_images=has_tags)
    return dataclasses.replace(grid, label_columns=["tags", "shapes"]) if is_ambiguous else grid


def _cvat_images(path: str, data: bytes) -> Iterator[_CvatImage]:
    events = ElementTree.iterparse(io.BytesIO(data), ("start", "end"))
    root = next(events)[1].tag
    if root != "annotations":
        kind = "Pascal VOC's XML" if root == "annotation" else "XML, but not CVAT's"
        raise UserError(f"{path}: is {kind}, which is not read. Write a table of paths and labels.")
    for event, element in events:
        if (event, element.tag) == ("end", "image"):
            children = [child for child in element if "label" in child.attrib]
            tags = {child.attrib["label"] for child in children if child.tag == "tag"}
            shapes = {child.attrib["label"] for child in children if child.tag != "tag"}
            yield _CvatImage(dict(element.attrib), tags, shapes)
            element.clear()


def is_label_studio(records: Numbered) -> bool:
    return any(isinstance(task.get("data"), dict) and "annotations" in task for _, task in records)


def of_label_studio(path: str, tasks: Numbered) -> Grid:
    """Returns a row for each valid annotation, with a column for each question."""
    answers = [(number, task, answer) for number, task in tasks for answer in _answers(task)]
    questions = list(dict.fromkeys(name for *_, answer in answers for name in answer or ()))
    # A task that nobody has annotated gets blank cells, and a skipped question an empty list.
    blank = dict.fromkeys(questions)
    no_choices = dict.fromkeys(questions, ())
    records = []
    for number, task, answer in answers:
        cells = blank if answer is None else no_choices | answer
        records.append((number, {"id": task.get("id"), **task["data"], **cells}))
    return from_records(path, records, label_columns=questions, allows_blank=True)


def with_choices_as_lists(record: Record) -> Record:
    """Replaces the `{"choices": [...]}` objects of Label Studio's JSON-MIN with their lists."""
    return {
        key: value["choices"] if isinstance(value, Mapping) and "choices" in value else value
        for key, value in record.items()
    }


def _answers(task: Record) -> list[Record | None]:
    """Returns the choices by question of each valid annotation, or [None] if there is none.

    The valid annotations are the ground truth, or else all that were not cancelled.
    """
    finished = [entry for entry in task.get("annotations") or () if not entry.get("was_cancelled")]
    valid = [entry for entry in finished if entry.get("ground_truth")] or finished
    answers = list[Record | None]()
    for annotation in valid:
        results = [result for result in annotation["result"] if result.get("type") == "choices"]
        answers.append({result["from_name"]: result["value"]["choices"] for result in results})
    return answers or [None]


def _grid_of_labels(path: str, records: list[Record], labels_whole_images: bool) -> Grid:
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
