"""The usual Keras script for Fashion-MNIST. It ends when its test accuracy first reaches 92%.

python benchmarks/peers/plain_keras.py IDX_DIR SEED
"""

import gzip
import sys

import numpy as np
import tf_keras
from tf_keras import layers


def read(name: str, header: int) -> np.ndarray:
    with gzip.open(f"{sys.argv[1]}/{name}-ubyte.gz") as file:
        return np.frombuffer(file.read(), np.uint8, offset=header)


def main() -> None:
    tf_keras.utils.set_random_seed(int(sys.argv[2]))
    images, test_images = (
        read(f"{s}-images-idx3", 16).reshape(-1, 28, 28, 1) for s in ("train", "t10k")
    )
    labels, test_labels = (read(f"{split}-labels-idx1", 8) for split in ("train", "t10k"))
    mean, std = np.float32(images.mean()), np.float32(images.std())
    model = tf_keras.Sequential()
    for width in (32, 64):
        model.add(layers.Conv2D(width, 3, padding="same", activation="relu"))
        model.add(layers.BatchNormalization())
        model.add(layers.MaxPooling2D())
    for layer in (
        layers.Flatten(),
        layers.Dropout(0.4),
        layers.Dense(128, "relu"),
        layers.Dropout(0.3),
        layers.Dense(10, "softmax"),
    ):
        model.add(layer)
    model.compile("adam", "sparse_categorical_crossentropy", ["accuracy"])

    def end_epoch(epoch: int, logs: dict) -> None:
        print(f"Epoch {epoch + 1}: accuracy {logs['val_accuracy']:.2%}", flush=True)
        model.stop_training = logs["val_accuracy"] >= 0.92

    model.fit(
        (images - mean) / std,
        labels,
        batch_size=128,
        epochs=20,
        verbose=0,
        validation_data=((test_images - mean) / std, test_labels),
        callbacks=[tf_keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)],
    )


if __name__ == "__main__":
    main()
