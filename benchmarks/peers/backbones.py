"""Features from files at 224 pixels, in turns: PyTorch's, or ONNX Runtime's from its export.

ONNX Runtime is quickest with an image for each core, and for some networks with int8 products.
"""

import argparse
import concurrent.futures
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch_step import ARCHITECTURES

sys.path.append(str(Path(__file__).resolve().parents[1]))
from turns import take_turns

MEAN, STD = (
    255 * np.array(x, "f4")[:, None, None] for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
)
CORES = len(os.sched_getaffinity(0))


def load(path: Path) -> np.ndarray:
    image = Image.open(path)
    image.draft("RGB", (448, 448))
    pixels = np.asarray(image.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))
    return (pixels.transpose(2, 0, 1).astype("f4", order="C") - MEAN) / STD


def in_pytorch(model: torch.nn.Module, paths: list[Path]) -> None:
    dtype = torch.bfloat16 if "bf16" in Path("/proc/cpuinfo").read_text() else torch.float32
    model = model.to(dtype, memory_format=torch.channels_last)
    batches = iter(
        torch.utils.data.DataLoader(
            paths * 10,
            8,
            num_workers=1,
            collate_fn=lambda x: torch.tensor(np.stack([*map(load, x)])),
        )
    )
    with torch.inference_mode():
        take_turns(lambda: len(model(next(batches).to(dtype, memory_format=torch.channels_last))))


def in_onnx(model: torch.nn.Module, paths: list[Path], file: Path, in_int8: bool) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime import quantization

    if not file.exists():
        example = (torch.zeros(1, 3, 224, 224),)
        torch.onnx.export(model, example, file, input_names=["x"], opset_version=20, dynamo=False)
    if in_int8:
        plain, file = file, file.with_suffix(".int8.onnx")
        quantization.quantize_dynamic(plain, file, ["MatMul"], per_channel=True, reduce_range=True)
    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    session, pool = (
        onnxruntime.InferenceSession(file, options),
        concurrent.futures.ThreadPoolExecutor(CORES),
    )
    results = pool.map(lambda path: session.run(None, {"x": load(path)[None]}), paths * 10)
    take_turns(lambda: len(list(itertools.islice(results, CORES))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=ARCHITECTURES)
    parser.add_argument("engine", choices=("pytorch", "float32", "int8"))
    parser.add_argument("photos", type=Path)
    parser.add_argument("work_dir", type=Path)
    flags = parser.parse_args()
    name, options = ARCHITECTURES[flags.network]
    model = timm.create_model(name, num_classes=0, **options).eval()
    paths = sorted(flags.photos.glob("*/*"))
    if flags.engine == "pytorch":
        in_pytorch(model, paths)
    else:
        in_onnx(model, paths, flags.work_dir / f"{name}.onnx", flags.engine == "int8")


if __name__ == "__main__":
    main()
