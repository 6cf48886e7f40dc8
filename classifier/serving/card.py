"""Writes `model_card.md`, which describes an export and shows how to call it."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from classifier.data.examples import Trait
from classifier.data.images.preprocessing import Preprocessing
from classifier.errors import listing
from classifier.evaluation.shipped import describe_scores
from classifier.runs.spec import RunSpec
from classifier.serving.card_decoding import decoding_lines
from classifier.serving.served import ServedModel
from classifier.tasks.base import Task

_OPEN_PHOTO = """from PIL import Image, ImageOps

image = Image.open("photo.jpg"){draft}
image = ImageOps.exif_transpose(image).convert("RGB")"""
_CALL_ON_BYTES = """import tensorflow as tf

model = tf.saved_model.load(".").signatures["serving_default"]
outputs = model(image_bytes=tf.constant([open("photo.jpg", "rb").read()]))"""
_CALLS = {
    "saved_model": """import numpy as np
import tensorflow as tf
{open}
model = tf.saved_model.load(".").signatures["serve_pixels"]
outputs = model(images=tf.constant(np.asarray(image)[None]))""",
    "onnx": """import numpy as np
import onnxruntime
{open}
session = onnxruntime.InferenceSession("model.onnx")
names = [output.name for output in session.get_outputs()]
outputs = dict(zip(names, session.run(None, {{"images": np.asarray(image)[None]}})))""",
    "tflite": """import numpy as np
from ai_edge_litert.interpreter import Interpreter  # pip install ai-edge-litert
{open}
{resize}
run = Interpreter("model.tflite").get_signature_runner()
outputs = run(image=np.asarray(image).reshape({shape}))""",
}
_PIXELS_INPUT = "`images` of `serve_pixels`: uint8 [N, H, W, 3], decoded as in the code below"
_INPUTS = {
    "saved_model": "`image_bytes`: string [N], image files of any size",
    "onnx": "`images`: uint8 [N, H, W, 3], upright RGB of any size",
    "tflite": (
        "`image`: uint8 {shape}, upright RGB, resized as in the code below. MediaPipe needs the "
        "same resizing"
    ),
}
_OUTPUTS = {
    "probabilities": "[{batch}, {width}], in the order of the label names",
    "value": "[{batch}, {width}], in the labels' own units",
    "class_id": "the predicted class, as an index into the label names",
    "class_name": "the name of the predicted class",
    "is_present": "[N, {width}], true for each predicted tag",
    "answer": "[1, {width}], 1 for each predicted class or tag, and 0 elsewhere",
    "decision": "{one_hot}`accepted`, `unsure` or `unfamiliar`",
}


class _Usage(NamedTuple):
    """Holds the description of an export's input, and example code that calls the export."""

    input_description: str
    code: str


def model_card(format: str, served: ServedModel, about: dict[str, Any]) -> bytes:
    """Returns an export's model card, as Markdown. `about` is the export's `classifier.json`."""
    spec = served.spec
    task = served.task
    usage = _usage(format, served)
    outputs = _output_descriptions(format, task.width, about["check"]["outputs"])
    printed_output = "class_name" if "class_name" in outputs else task.answer_name
    counts = ", ".join(f"{count:,} {split}" for split, count in spec.examples.items())
    names = listing(map(_as_code, task.class_names), 30)
    lines = [
        f"# {task.name.capitalize()} model: {_as_code(spec.config.model.name)}",
        "",
        f"- Data: {counts} examples." if counts else "- Data: its size was not recorded.",
        f"- Label names (the full list is in `classifier.json`): {names}.",
        f"- Weights: {_origin(spec)}; step {about['step']:,}, {about.get('precision', 'float32')}.",
        *(f"- Warning: {_escaped(warning)}" for warning in about["warnings"]),
        *(f"- {_escaped(line)}" for line in served.decisions.in_words()),
        *_score_lines(served.task, about),
        *_precision_lines(served.task, about),
        f"- Input {usage.input_description}.",
        *(f"- Output `{name}`: {description}." for name, description in outputs.items()),
        "",
        "The scores apply only to images like the data above. To try the model, run this code in "
        "this folder:",
        "",
        "```python",
        usage.code,
        f'print(outputs["{printed_output}"][0])',
        "```\n",
    ]
    return "\n".join(lines).encode(errors="replace")


def _usage(format: str, served: ServedModel) -> _Usage:
    preprocessing = served.preprocessing
    decoding = decoding_lines(Trait(served.spec.image_traits), preprocessing.pixel_options)
    if format == "saved_model" and not decoding:
        return _Usage(_INPUTS[format], _CALL_ON_BYTES)
    draft = ""
    if preprocessing.is_standard:
        side = 2 * max(preprocessing.shape[:2])
        draft = f"\nimage.draft(None, ({side}, {side}))  # decodes a large JPEG as training did"
    shape = [1, *preprocessing.shape[:2], 3]
    code = _CALLS[format].format(
        open=decoding or _OPEN_PHOTO.format(draft=draft),
        resize=_resizing_code(preprocessing),
        shape=shape,
    )
    if format == "saved_model":
        return _Usage(_PIXELS_INPUT, code)
    return _Usage(_INPUTS[format].format(shape=shape), code)


def _output_descriptions(format: str, width: int, checked_outputs: list[str]) -> dict[str, str]:
    """Describes each output that the export has, keyed by the output's name."""
    names = [name for name in _OUTPUTS if name in checked_outputs]
    fields = {"width": width, "batch": "N", "one_hot": ""}
    if format == "tflite":
        # The file does not have these two outputs. Its check derived them from `answer`.
        names = [name for name in names if name not in ("class_id", "is_present")]
        fields |= {"batch": 1, "one_hot": "[1, 3], one-hot for "}
    return {name: _OUTPUTS[name].format(**fields) for name in names}


def _score_lines(task: Task, about: dict[str, Any]) -> Iterator[str]:
    """Yields a list item for each scored split, followed by that split's own warnings."""
    presentation = task.presentation
    if not any(about["metrics"].values()):
        yield f"- The model was not scored on any held-out image, so its {task.main} is unknown."
    for split, scores in about["metrics"].items():
        if not scores:
            continue
        caveat = ", which was used to select the model" if split == "validation" else ""
        score = presentation.show(scores[task.main])
        sample = presentation.describe_sample(scores)
        headline = f"- {split.capitalize()} {task.main}{caveat}: {score} ({sample})."
        sentences = [*presentation.describe_baselines(scores), *describe_scores(task, scores)]
        yield f"{headline} {_escaped(' '.join(sentences))}".rstrip()
        for warning in scores["warnings"]:
            if warning not in about["warnings"]:
                yield f"  - Warning: {_escaped(warning)}"


def _precision_lines(task: Task, about: dict[str, Any]) -> Iterator[str]:
    """Yields list items that compare a float16 or int8 export with the float32 model."""
    if about.get("precision", "float32") == "float32":
        return
    check = about["check"]
    if task.main in check:
        exported_score = task.presentation.show(check[task.main])
        trained_score = task.presentation.show(check[f"trained_{task.main}"])
        yield (
            f"- The scores above are for the float32 model. On {check['examples']:,} "
            f"{check['split']} examples, this file scores {exported_score}, and the float32 model "
            f"scores {trained_score}."
        )
    yield (
        f"- This file's answers differ from the float32 model's for {check['changed_answers']:.1%} "
        f"of {check['compared']:,} images."
    )


def _origin(spec: RunSpec) -> str:
    """Says where a run's initial weights came from, and those of its teacher if it had one."""
    if pretrained := spec.pretrained:
        licence = (
            _as_code(pretrained.licence) if pretrained.licence else "not recorded: see its source"
        )
        source = _as_code(spec.config.model.pretrained)
        text = f"from {source} (SHA-256 {pretrained.sha256[:12]}; licence {licence})"
    elif init_checkpoint := spec.config.train.init_checkpoint:
        text = f"from {_as_code(init_checkpoint)}"
    else:
        text = "trained from scratch"
    if spec.teacher:
        text += f"; distilled from a model {_origin(spec.teacher_spec)}"
    return text


def _resizing_code(preprocessing: Preprocessing) -> str:
    """Returns Pillow code that resizes `image` as training did, to within rounding."""
    height, width, _ = preprocessing.shape
    kernel = "BICUBIC" if preprocessing.interpolation == "bicubic" else "BILINEAR"
    arguments = f"({width}, {height}), Image.Resampling.{kernel}"
    if preprocessing.is_padded:
        rgb_mean = preprocessing.mean * (3 // len(preprocessing.mean))
        colour = tuple(round(255 * value) for value in rgb_mean)
        return f"image = ImageOps.pad(image, {arguments}, {colour})"
    fraction = preprocessing.centre_fraction
    if not fraction:
        return f"image = image.resize({arguments})"
    # The crop is rounded to whole pixels, as in training.
    if preprocessing.is_squeezed:
        crop_size = f"np.rint({fraction:.6g} * np.array(image.size))"
    else:
        scale = f"min(image.width / {width}, image.height / {height})"
        crop_size = f"np.rint({fraction:.6g} * {scale} * np.array([{width}, {height}]))"
    return (
        f"crop_size = {crop_size}\n"
        "corner = (image.size - crop_size) // 2\n"
        f"image = image.crop((*corner, *(corner + crop_size))).resize({arguments})"
    )


def _as_code(name: object) -> str:
    """Formats a name as inline code, so that none of its characters is read as Markdown."""
    return "`" + json.dumps(str(name), ensure_ascii=False)[1:-1].replace("`", "'") + "`"


def _escaped(text: str) -> str:
    """Puts text on one line, and escapes its Markdown and HTML characters."""
    return re.sub(r"([<>\[\]`*])", r"\\\1", " ".join(text.splitlines()))
