"""`model_card.md`, which goes beside each export."""

import json
import re
from collections.abc import Iterator
from typing import Any

from classifier.errors import listing
from classifier.evaluation.shipped import describe_scores
from classifier.runs.spec import RunSpec
from classifier.serving.served import ServedModel

_OPEN = """image = Image.open("photo.jpg"){reduce}
image = ImageOps.exif_transpose(image).convert("RGB")"""
_CALLS = {
    "saved_model": """import tensorflow as tf

model = tf.saved_model.load(".").signatures["serving_default"]
outputs = model(image_bytes=tf.constant([open("photo.jpg", "rb").read()]))""",
    "onnx": f"""import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession("model.onnx")
names = [output.name for output in session.get_outputs()]
{_OPEN}
outputs = dict(zip(names, session.run(None, {{{{"images": np.asarray(image)[None]}}}})))""",
    "tflite": f"""import numpy as np
from ai_edge_litert.interpreter import Interpreter  # pip install ai-edge-litert
from PIL import Image, ImageOps

run = Interpreter("model.tflite").get_signature_runner()
{_OPEN}
{{resize}}
outputs = run(image=np.asarray(image).reshape({{shape}}))""",
}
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
    facts = {"width": task.width, "shape": shape, "resize": _resizing(served)}
    side = 2 * max(preprocessing.shape[:2])
    reduce = f"\nimage.draft(None, ({side}, {side}))  # decodes a large JPEG as training did"
    facts["reduce"] = "" if preprocessing.is_gardens else reduce
    facts["batch"] = 1 if format == "tflite" else "N"
    facts["hot"] = "[1, 3], with 1 at one of " * (format == "tflite")
    outputs = [name for name in _OUTPUTS if name in about["check"]["outputs"]]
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
        f"- Input {_INPUTS[format].format(**facts)}.",
        *(f"- Output `{name}`: {_OUTPUTS[name].format(**facts)}." for name in outputs),
        "",
        "The scores hold for images like those of that data. In this folder:",
        "",
        "```python",
        _CALLS[format].format(**facts),
        f'print(outputs["{shown}"][0])',
        "```\n",
    ]
    return "\n".join(lines).encode(errors="replace")


def _scores(served: ServedModel, about: dict[str, Any]) -> Iterator[str]:
    task, check = served.task, about["check"]
    for split, scores in about["metrics"].items():
        if scores:
            chose = ", by which it was chosen" if split == "validation" else ""
            said = [*task.describe_baselines(scores), *describe_scores(task, scores)]
            yield (
                f"- {split.capitalize()} {task.main}{chose}: {task.show(scores[task.main])} "
                f"({task.describe_sample(scores)}). {_escaped(' '.join(said))}".rstrip()
            )
            own = (each for each in scores["warnings"] if each not in about["warnings"])
            yield from (f"  - Warning: {_escaped(warning)}" for warning in own)
    if about.get("precision", "float32") == "float32":
        return
    if task.main in check:
        found, trained = (task.show(check[f"{each}{task.main}"]) for each in ("", "trained_"))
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


def _resizing(served: ServedModel) -> str:
    """Pillow's lines for the preprocessing, to within rounding."""
    found, (height, width, _) = served.preprocessing, served.preprocessing.shape
    kernel = "BICUBIC" if found.interpolation == "bicubic" else "BILINEAR"
    how = f"({width}, {height}), Image.Resampling.{kernel}"
    if found.is_padded:
        colour = tuple(round(255 * x) for x in found.mean * (3 // len(found.mean)))
        return f"image = ImageOps.pad(image, {how}, {colour})"
    if not (share := height / (height + 32) if found.is_gardens else found.crop_fraction):
        return f"image = image.resize({how})"
    if not found.is_squeezed:
        return f"image = ImageOps.fit(image, {how}, bleed={(1 - share) / 2:.4f})"
    margins = (
        f"(round(image.width * {(1 - share) / 2:.4f}), round(image.height * {(1 - share) / 2:.4f}))"
    )
    return f"image = ImageOps.crop(image, {margins}).resize({how})"


def _text(name: object) -> str:
    """As code, so that no name is taken for markup."""
    return "`" + json.dumps(str(name), ensure_ascii=False)[1:-1].replace("`", "'") + "`"


def _escaped(text: str) -> str:
    return re.sub(r"([<>\[\]`*])", r"\\\1", " ".join(text.splitlines()))
