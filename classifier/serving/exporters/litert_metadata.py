"""Adds the metadata that MediaPipe reads from a LiteRT file.

To avoid a dependency on MediaPipe, this module writes the few tables of `metadata_schema.fbs` that
are needed. Each table is given as a dict from field number to value.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np

from classifier.runs.export_folder import labels_file

# These are values of the schema's enums and unions.
_FEATURE_CONTENT = 1
_IMAGE_CONTENT = 2
_RGB_COLOUR_SPACE = 1
_NORMALISATION_UNIT = 1
_AXIS_LABELS_FILE = 2


def with_metadata(model: bytes, labels: Mapping[str, Sequence[str]]) -> bytes:
    """Returns the model with MediaPipe's metadata, and with a label file for each output.

    `labels` maps each output's name to its labels. The model's outputs are put in that order.
    """
    from ai_edge_litert import schema_py_generated as schema

    # The model normalises its own input, so MediaPipe is given a mean of 0 and a deviation of 1.
    identity = {0: _NORMALISATION_UNIT, 1: {0: np.zeros(1, "f4"), 1: np.ones(1, "f4")}}
    image = {0: "image", 3: {0: _IMAGE_CONTENT, 1: {0: _RGB_COLOUR_SPACE}}, 4: [identity]}
    outputs = [
        {0: name, 3: {0: _FEATURE_CONTENT, 1: {}}, 6: [{0: f"{name}.txt", 2: _AXIS_LABELS_FILE}]}
        for name in labels
    ]
    metadata = {0: "classifier", 3: [{2: [image], 3: outputs}], 7: "1.0.0"}
    builder = flatbuffers.Builder()
    builder.Finish(_serialize(builder, metadata), b"M001")

    parsed = schema.ModelT.InitFromPackedBuf(model)
    buffer = schema.BufferT()
    buffer.data = np.frombuffer(builder.Output(), np.uint8)
    entry = schema.MetadataT()
    entry.name = "TFLITE_METADATA"
    entry.buffer = len(parsed.buffers)
    parsed.buffers.append(buffer)
    parsed.metadata = [*(parsed.metadata or ()), entry]
    tensors = {
        output.name.decode(): output.tensorIndex for output in parsed.signatureDefs[0].outputs
    }
    parsed.subgraphs[0].outputs = [tensors[name] for name in labels]
    builder = flatbuffers.Builder(len(model) + 2**16)
    builder.Finish(parsed.Pack(builder), b"TFL3")

    # MediaPipe looks for the label files in a zip archive that is appended to the model.
    file = io.BytesIO(builder.Output())
    with zipfile.ZipFile(file, "a") as archive:
        for output_name, names in labels.items():
            archive.writestr(zipfile.ZipInfo(f"{output_name}.txt"), labels_file(names))
    return file.getvalue()


def _serialize(builder: flatbuffers.Builder, value: Any) -> int:
    """Writes a string, array, list of tables or table to the builder, and returns its offset.

    A table's integer fields are written as single bytes.
    """
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, list):
        tables = [_serialize(builder, table) for table in value]
        builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()
    offsets = {
        field: _serialize(builder, item)
        for field, item in value.items()
        if not isinstance(item, int)
    }
    builder.StartObject(max(value, default=-1) + 1)
    for field, item in value.items():
        if field in offsets:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
        else:
            builder.PrependUint8Slot(field, item, 0)
    return builder.EndObject()
