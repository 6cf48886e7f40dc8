"""A PyTorch train step at 224 pixels: channels-last, fused AdamW, and bfloat16 if native."""

import argparse
import sys
from pathlib import Path

import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

sys.path.append(str(Path(__file__).resolve().parents[1]))
from turns import take_turns

ARCHITECTURES = {
    "dinov2": ("vit_small_patch14_dinov2", {"img_size": 224}),
    "convnext": ("convnext_tiny", {}),
    "mobilenet": ("mobilenetv3_large_100", {}),
    "resnet50": ("resnet50", {}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=ARCHITECTURES)
    parser.add_argument("mode", choices=("eager", "compiled", "flops"))
    parser.add_argument("batch", type=int)
    flags = parser.parse_args()
    name, options = ARCHITECTURES[flags.network]
    images, labels = torch.randn(flags.batch, 3, 224, 224), torch.arange(flags.batch) % 10
    if flags.mode == "flops":  # of one image's forward pass
        timm.layers.set_fused_attn(False)  # which the counter doesn't see on a CPU
        with FlopCounterMode(display=False) as counter:
            timm.create_model(name, num_classes=10, **options)(images[:1])
        print(f"GFLOP: {counter.get_total_flops() / 1e9}")
        return
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_native = device == "cuda" or "bf16" in Path("/proc/cpuinfo").read_text()
    model = timm.create_model(name, num_classes=10, **options)
    model = model.to(device, memory_format=torch.channels_last)
    images, labels = images.to(device, memory_format=torch.channels_last), labels.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if flags.mode == "compiled" else model

    def step() -> int:
        with torch.autocast(device, torch.bfloat16, enabled=is_native):
            loss = torch.nn.functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        return flags.batch

    take_turns(step)


if __name__ == "__main__":
    main()
