"""`model_card.md`, which goes beside each export."""

import json
import re
from collections.abc import Iterator
from typing import Any

from classifier.data.examples import Trait
from classifier.data.images.preprocessing import Preprocessing
from classifier.errors import listing
from classifier.evaluation.shipped import describe_scores
from classifier.runs.spec import RunSpec
from classifier.serving.card_decoding import decoding_lines
from classifier.serving.served import ServedModel

_OPEN = """from PIL import Image, ImageOps

image = Image.open("photo.jpg"){reduce}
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
_PIXELS_INPUT = "`images` of `serve_pixels`: uint8 [N, H, W, 3], decoded as below"
_INPUTS = {
    "saved_model": "`image_bytes`: string [N], image files of any size",
    "onnx": "`images`: uint8 [N, H, W, 3], upright RGB of any size",
    "tflite": "`image`: uint8 {shape}, upright RGB, and resized as below, for MediaPipe too",
}
_OUTPUTS = {
    "probabilities": "[{batch}, {width}], in the order of the names",
    "value": "[{batch}, {width}], in the labels' own units",
    "class_id": "the answer, as an index into the names",
    "class_name": "the answer",
    "is_present": "[N, {width}], whether each tag is answered",
    "answer": "[1, {width}], 1 for what is answered",
    "decision": "{hot}`accepted`, `unsure` or `unfamiliar`",
}


def model_card(format: str, served: ServedModel, about: dict[str, Any]) -> bytes:
    spec, task, preprocessing = served.spec, served.task, served.preprocessing
    shape = [1, *preprocessing.shape[:2], 3]
    facts = {"width": task.width, "shape": shape, "resize": _resizing(preprocessing)}
    side = 2 * max(preprocessing.shape[:2])
    reduce = f"\nimage.draft(None, ({side}, {side}))  # decodes a large JPEG as training did"
    decoding = decoding_lines(Trait(spec.image_traits), preprocessing.pixel_options)
    facts["open"] = decoding or _OPEN.format(reduce=reduce if preprocessing.is_standard else "")
    call, takes = _CALLS[format].format(**facts), _INPUTS[format].format(**facts)
    if format == "saved_model":
        call, takes = (call, _PIXELS_INPUT) if decoding else (_CALL_ON_BYTES, takes)
    facts["batch"] = 1 if format == "tflite" else "N"
    facts["hot"] = "[1, 3], with 1 at one of " * (format == "tflite")
    outputs = [name for name in _OUTPUTS if name in about["check"]["outputs"]]
    if format == "tflite":  # its check derives these from `answer`
        outputs = [name for name in outputs if name not in ("class_id", "is_present")]
    shown = "class_name" if "class_name" in outputs else task.answer_name
    counts = ", ".join(f"{count:,} {split}" for split, count in spec.examples.items())
    lines = [
        f"# {task.name.capitalize()} model: {_text(spec.config.model.name)}",
        "",
        f"- Data: {counts or 'its size was not recorded'}.",
        f"- Names, all in `classifier.json`: {listing(map(_text, task.class_names), 30)}.",
        f"- Weights: {_origin(spec)}; step {about['step']:,}, {about.get('precision', 'float32')}.",
        *(f"- Warning: {_escaped(warning)}" for warning in about["warnings"]),
        *(f"- {_escaped(line)}" for line in served.decisions.in_words()),
        *_scores(served, about),
        f"- Input {takes}.",
        *(f"- Output `{name}`: {_OUTPUTS[name].format(**facts)}." for name in outputs),
        "",
        "The scores hold for images like those of that data. In this folder:",
        "",
        "```python",
        call,
        f'print(outputs["{shown}"][0])',
        "```\n",
    ]
    return "\n".join(lines).encode(errors="replace")


def _scores(served: ServedModel, about: dict[str, Any]) -> Iterator[str]:
    task, check = served.task, about["check"]
    for split, scores in about["metrics"].items():
        if scores:
            chose = ", by which it was chosen" if split == "validation" else ""
            said = [*task.presentation.describe_baselines(scores), *describe_scores(task, scores)]
            score = task.presentation.show(scores[task.main])
            sample = task.presentation.describe_sample(scores)
            headline = f"- {split.capitalize()} {task.main}{chose}: {score} ({sample})."
            yield f"{headline} {_escaped(' '.join(said))}".rstrip()
            own = (each for each in scores["warnings"] if each not in about["warnings"])
            yield from (f"  - Warning: {_escaped(warning)}" for warning in own)
    if about.get("precision", "float32") == "float32":
        return
    if task.main in check:
        found, trained = (
            task.presentation.show(check[f"{each}{task.main}"]) for each in ("", "trained_")
        )
        where = f"{check['examples']:,} {check['split']} examples"
        yield f"- Those are of float32. On {where}, this file has {found}, and float32 {trained}."
    yield (
        f"- Its answers differ from float32's for {check['changed_answers']:.1%} of "
        f"{check['compared']:,} images."
    )


def _origin(spec: RunSpec) -> str:
    model, text = spec.config.model, "trained from scratch"
    if origin := spec.pretrained:
        licence = _text(origin.licence) if origin.licence else "not recorded: see its source"
        text = f"from {_text(model.pretrained)} (SHA-256 {origin.sha256[:12]}; licence {licence})"
    elif start := spec.config.train.init_checkpoint:
        text = f"from {_text(start)}"
    return text + (f"; distilled from a model {_origin(spec.teacher_spec)}" if spec.teacher else "")


def _resizing(found: Preprocessing) -> str:
    """Pillow's lines for the preprocessing, to within rounding."""
    height, width, _ = found.shape
    kernel = "BICUBIC" if found.interpolation == "bicubic" else "BILINEAR"
    how = f"({width}, {height}), Image.Resampling.{kernel}"
    if found.is_padded:
        colour = tuple(round(255 * x) for x in found.mean * (3 // len(found.mean)))
        return f"image = ImageOps.pad(image, {how}, {colour})"
    if not (share := found.centre_fraction):
        return f"image = image.resize({how})"
    # At whole pixels, as in training.
    if found.is_squeezed:
        kept = f"kept = np.rint({share:.6g} * np.array(image.size))"
    else:
        scale = f"min(image.width / {width}, image.height / {height})"
        kept = f"kept = np.rint({share:.6g} * {scale} * np.array([{width}, {height}]))"
    return (
        f"{kept}\ncorner = (image.size - kept) // 2\n"
        f"image = image.crop((*corner, *(corner + kept))).resize({how})"
    )


def _text(name: object) -> str:
    """As code, so that no name is taken for markup."""
    return "`" + json.dumps(str(name), ensure_ascii=False)[1:-1].replace("`", "'") + "`"


def _escaped(text: str) -> str:
    return re.sub(r"([<>\[\]`*])", r"\\\1", " ".join(text.splitlines()))
