"""PyTorch's features of a frozen backbone, and scikit-learn's logistic regression on them.

DATA holds `train` and `test`, each with a folder a class. The penalty is cross-validated.
"""

import argparse

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torchvision import datasets, transforms


def backbone(name: str, dtype: torch.dtype):
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0)
        return model.eval().to(dtype, memory_format=torch.channels_last)
    import transformers

    model = transformers.AutoModel.from_pretrained(name).eval().to(dtype)

    def features(images: torch.Tensor) -> torch.Tensor:
        tokens = model(images).last_hidden_state
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)

    return features


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("backbone")
    parser.add_argument("--bfloat16", action="store_true")
    parser.add_argument("--size", type=int, default=224)
    flags = parser.parse_args()
    dtype = torch.bfloat16 if flags.bfloat16 else torch.float32
    model = backbone(flags.backbone, dtype)
    prepare = transforms.Compose(
        [
            transforms.Resize((flags.size, flags.size), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )

    @torch.inference_mode()
    def features(split: str) -> tuple[np.ndarray, list[int]]:
        folder = datasets.ImageFolder(f"{flags.data}/{split}", prepare)
        batches = torch.utils.data.DataLoader(folder, 16, num_workers=1)
        rows = [model(x.to(dtype, memory_format=torch.channels_last)).float() for x, _ in batches]
        return torch.cat(rows).numpy(), folder.targets

    regression = LogisticRegressionCV(Cs=np.logspace(-3, 0, 4), cv=3, scoring="neg_log_loss")
    train = features("train")
    with threadpool_limits(1):  # which is several times faster
        fitted = make_pipeline(StandardScaler(), regression).fit(*train)
    rows, labels = features("test")
    print(f"Test accuracy: {np.mean(fitted.predict(rows) == labels):.2%}")


if __name__ == "__main__":
    main()
