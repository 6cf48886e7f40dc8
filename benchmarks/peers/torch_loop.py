"""A PyTorch and timm loop, tuned in good faith, that does what our command does each epoch.

Channels-last, bfloat16 where the hardware has it, loader workers and a fused optimizer. It
evaluates and saves after each epoch. DATA holds `train` and `val`, each with a folder a class.
"""

import argparse
import math
import os
from pathlib import Path

import timm
import timm.optim
import torch
from torchvision import datasets, transforms

NORMALISE = [
    transforms.ToTensor(),
    transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]


def imagenet_recipe() -> tuple:
    model = timm.create_model("resnet50")
    train = [transforms.RandomResizedCrop(224, (0.05, 1)), transforms.RandomHorizontalFlip()]
    return model, train, [transforms.Resize(256), transforms.CenterCrop(224)]


def finetune_recipe(classes: int) -> tuple:
    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=classes)
    turn = transforms.RandomAffine(15, (0.05, 0.05), interpolation=2)  # bilinear
    train = [transforms.RandomResizedCrop(160, (0.6, 1)), turn]
    return model, train, [transforms.Resize((160, 160))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=("imagenet", "finetune"))
    parser.add_argument("data")
    parser.add_argument("out")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    torch.manual_seed(flags.seed)
    torch.backends.cudnn.benchmark = True
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_native = (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device == "cuda"
        else "bf16" in Path("/proc/cpuinfo").read_text()
    )
    classes = len(os.listdir(f"{flags.data}/train"))
    model, *steps = imagenet_recipe() if flags.recipe == "imagenet" else finetune_recipe(classes)
    model = model.to(device, memory_format=torch.channels_last)
    train, validation = (
        torch.utils.data.DataLoader(
            datasets.ImageFolder(f"{flags.data}/{split}", transforms.Compose(own + NORMALISE)),
            flags.batch,
            shuffle=split == "train",
            drop_last=split == "train",
            num_workers=max(len(os.sched_getaffinity(0)) // 2, 1),
            persistent_workers=True,
            pin_memory=device == "cuda",
        )
        for split, own in zip(("train", "val"), steps, strict=True)
    )
    if flags.recipe == "imagenet":
        optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=2e-4, fused=True)
    else:
        groups = timm.optim.param_groups_layer_decay(model, 0.05, layer_decay=0.85)
        groups = [group | {"lr": 2e-3 * group["lr_scale"]} for group in groups]
        optimizer = torch.optim.AdamW(groups, fused=True)
    warmup, total = len(train) / 2, flags.epochs * len(train)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: (
            t / warmup
            if t < warmup
            else math.cos(math.pi / 2 * (t - warmup) / (total - warmup)) ** 2
        ),
    )

    def logits(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=is_native):
            return model(images.to(device, non_blocking=True, memory_format=torch.channels_last))

    os.makedirs(flags.out, exist_ok=True)
    for epoch in range(1, flags.epochs + 1):
        model.train()
        for images, labels in train:
            loss = torch.nn.functional.cross_entropy(
                logits(images), labels.to(device), label_smoothing=0.1
            )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        model.eval()
        with torch.inference_mode():
            right = sum(int((logits(x).argmax(1).cpu() == y).sum()) for x, y in validation)
        print(
            f"Epoch {epoch}/{flags.epochs}: accuracy {right / len(validation.dataset):.2%}",
            flush=True,
        )
        torch.save([model.state_dict(), optimizer.state_dict()], f"{flags.out}/last.pt")


if __name__ == "__main__":
    main()
