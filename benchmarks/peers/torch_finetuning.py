"""Compares ways to fine-tune DINOv2-small in PyTorch, with the same seconds for each.

    PEERS/bin/python benchmarks/peers/torch_finetuning.py TABLE [--size 84 154] [--seconds 200]

TABLE has the columns path, label and split, and at least three classes. A fifth of its training
rows is held out and scored, and its test rows are not read. Every method starts from the same
fitted linear head. `last_blocks` follows the recipe of `classifier auto`, and the other methods
are the alternatives to it.
"""

import argparse
import csv
import math
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from torch import nn
from torchvision.transforms import v2

METHODS = ("last_blocks", "cached_activations", "stochastic_depth", "lora")
FROZEN_BLOCKS = 8
BATCH_SIZE = 16
LABEL_SMOOTHING = 0.05
normalize = v2.Compose(
    [v2.ToDtype(torch.float32, True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)


class LowRankUpdate(nn.Module):
    """A frozen linear layer plus a trained product of two thin matrices (LoRA)."""

    def __init__(self, layer: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, rank, bias=False)
        self.up = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layer(inputs) + self.up(self.down(inputs))


class Network(nn.Module):
    """DINOv2-small in two parts, with a linear head on the class token and the mean patch."""

    def __init__(self, classes: int, skip_rate: float = 0.0) -> None:
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
        self.backbone.requires_grad_(False)
        self.blocks = self.backbone.encoder.layer
        self.head = nn.Linear(2 * self.backbone.config.hidden_size, classes)
        self.skip_rate = skip_rate

    def early(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.backbone.embeddings(normalize(images))
        for block in self.blocks[:FROZEN_BLOCKS]:
            tokens = block(tokens)
        return tokens

    def features(self, tokens: torch.Tensor) -> torch.Tensor:
        for block in self.blocks[FROZEN_BLOCKS:]:
            kept = nn.functional.dropout(
                torch.ones(len(tokens), 1, 1), self.skip_rate, self.training
            )
            tokens = tokens + kept * (block(tokens) - tokens)
        tokens = self.backbone.layernorm(tokens)
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(tokens))


@torch.no_grad()
def in_batches(function, inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([function(batch) for batch in inputs.split(BATCH_SIZE)])


def trained_parameters(network: Network, method: str) -> list[dict]:
    """Unfreezes what the method trains, and returns the optimizer's parameter groups."""
    groups = [{"params": list(network.head.parameters()), "peak": 1.5e-4}]
    if method == "lora":
        for module in list(network.blocks.modules()):
            for name, layer in list(module.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(module, name, LowRankUpdate(layer))
        updates = [weight for weight in network.blocks.parameters() if weight.requires_grad]
        return [*groups, {"params": updates, "peak": 1e-3}]
    for depth, block in enumerate(reversed(network.blocks[FROZEN_BLOCKS:]), 1):
        block.requires_grad_(True)
        groups.append({"params": list(block.parameters()), "peak": 1.5e-4 * 0.85**depth})
    return groups


def train(
    network: Network, method: str, images: torch.Tensor, labels: torch.Tensor, seconds: float
) -> float:
    """Trains with a cosine schedule over the seconds, and returns the number of epochs."""
    height, width = images.shape[-2:]
    ratios = (width / height * 3 / 4, width / height * 4 / 3)
    augment = v2.Compose(
        [
            v2.RandomAffine(10, (0.03, 0.03), interpolation=v2.InterpolationMode.BILINEAR),
            v2.RandomResizedCrop((height, width), (0.7, 1), ratios),
            v2.RandomHorizontalFlip(),
            v2.ColorJitter(0.2, 0.2, 0.2),
        ]
    )
    optimizer = torch.optim.AdamW(trained_parameters(network, method))
    began, seen = time.monotonic(), 0
    cached = in_batches(network.early, images) if method == "cached_activations" else None
    first_step = time.monotonic()
    network.train()
    while True:
        for rows in torch.randperm(len(images)).split(BATCH_SIZE):
            progress = (time.monotonic() - first_step) / (began + seconds - first_step)
            if progress >= 1:
                return seen / len(images)
            factor = min(10 * progress, 1) * (1 + math.cos(math.pi * progress)) / 2
            for group in optimizer.param_groups:
                group["lr"] = factor * group["peak"]
            if cached is None:
                tokens = network.early(torch.stack([augment(image) for image in images[rows]]))
            else:
                tokens = cached[rows]
            loss = nn.functional.cross_entropy(
                network(tokens), labels[rows], label_smoothing=LABEL_SMOOTHING
            )
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            seen += len(rows)


def score(network: Network, images: torch.Tensor, labels: torch.Tensor) -> str:
    """Describes the accuracy, and the loss at the best temperature."""
    network.eval()
    logits = in_batches(lambda batch: network(network.early(batch)), images)
    loss = min(nn.functional.cross_entropy(logits / t, labels) for t in np.geomspace(0.25, 4, 41))
    return f"accuracy {(logits.argmax(1) == labels).float().mean():.1%}, loss {loss:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=[84, 154], help="height and width")
    parser.add_argument("--seconds", type=float, default=200)
    flags = parser.parse_args()
    rows = csv.DictReader(flags.table.read_text().splitlines())
    paths, names = zip(
        *[(r["path"], r["label"]) for r in rows if r["split"] == "train"], strict=True
    )
    pictures = [Image.open(path).convert("RGB").resize(flags.size[::-1]) for path in paths]
    images = torch.stack([v2.functional.pil_to_tensor(picture) for picture in pictures])
    classes, indices = np.unique(names, return_inverse=True)
    labels = torch.from_numpy(indices)
    kept, held_out = train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=indices, random_state=0
    )

    frozen = Network(len(classes)).eval()
    features = in_batches(lambda batch: frozen.features(frozen.early(batch)), images[kept])
    fitted = LogisticRegression(C=0.03, max_iter=1000).fit(features.numpy(), indices[kept])
    frozen.head.weight.data[:] = torch.from_numpy(fitted.coef_)
    frozen.head.bias.data[:] = torch.from_numpy(fitted.intercept_)
    print(f"linear head: {score(frozen, images[held_out], labels[held_out])}", flush=True)
    for method in METHODS:
        torch.manual_seed(0)
        network = Network(len(classes), skip_rate=0.1 if method == "stochastic_depth" else 0.0)
        network.load_state_dict(frozen.state_dict())
        epochs = train(network, method, images[kept], labels[kept], flags.seconds)
        scores = score(network, images[held_out], labels[held_out])
        print(f"{method}: {scores}, after {epochs:.1f} epochs", flush=True)


if __name__ == "__main__":
    main()
