"""The metadata that MediaPipe reads from a LiteRT file.

To save a dependency on MediaPipe, this writes the few tables of `metadata_schema.fbs` that are
needed, each as a dict from field number to value.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from classifier.runs.export_folder import labels_file

_FEATURES, _IMAGE = 1, 2  # kinds of content
_RGB = 1  # a colour space
_NORMALISATION = 1  # a kind of processing
_AXIS_LABELS = 2  # a kind of file


def with_metadata(model: bytes, labels: Mapping[str, Sequence[str]]) -> bytes:
    """`labels` has those of each output. The outputs are put in its order."""
    from ai_edge_litert import schema_py_generated as schema

    # The model normalises its input itself.
    unchanged = {0: _NORMALISATION, 1: {0: np.zeros(1, "f4"), 1: np.ones(1, "f4")}}
    image = {0: "image", 3: {0: _IMAGE, 1: {0: _RGB}}, 4: [unchanged]}
    outputs = [
        {0: name, 3: {0: _FEATURES, 1: {}}, 6: [{0: f"{name}.txt", 2: _AXIS_LABELS}]}
        for name in labels
    ]
    builder = flatbuffers.Builder()
    builder.Finish(
        _built(builder, {0: "classifier", 3: [{2: [image], 3: outputs}], 7: "1.0.0"}), b"M001"
    )

    parsed, buffer, entry = (
        schema.ModelT.InitFromPackedBuf(model),
        schema.BufferT(),
        schema.MetadataT(),
    )
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry.name, entry.buffer = "TFLITE_METADATA", len(parsed.buffers)
    parsed.buffers.append(buffer)
    parsed.metadata = [*(parsed.metadata or ()), entry]
    tensors = {each.name.decode(): each.tensorIndex for each in parsed.signatureDefs[0].outputs}
    parsed.subgraphs[0].outputs = [tensors[name] for name in labels]
    builder = flatbuffers.Builder(len(model) + 2**16)
    builder.Finish(parsed.Pack(builder), b"TFL3")

    with zipfile.ZipFile(whole := io.BytesIO(builder.Output()), "a") as files:  # after the model
        for name, names in labels.items():
            files.writestr(zipfile.ZipInfo(f"{name}.txt"), labels_file(names))
    return whole.getvalue()


def _built(builder: flatbuffers.Builder, value: Any) -> int:
    """The offset of a text, an array, a list of tables, or a table, whose numbers are one byte."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [_built(builder, each) for each in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    offsets = {field: _built(builder, x) for field, x in value.items() if not isinstance(x, int)}
    builder.StartObject(max(value, default=-1) + 1)
    for field, x in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            builder.PrependUint8Slot(field, x, 0)
    return builder.EndObject()
