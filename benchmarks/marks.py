"""A callback that tells a benchmark where the run is: one letter an event, in the file $MARKS."""

import os

import tf_keras


class Marks(tf_keras.callbacks.Callback):
    def mark(self, letter: str) -> None:
        with open(os.environ["MARKS"], "a") as file:
            file.write(letter)

    def on_train_begin(self, logs: dict | None = None) -> None:
        self.mark("B")

    def on_train_batch_end(self, batch: int, logs: dict | None = None) -> None:
        self.mark("s")

    def on_test_begin(self, logs: dict | None = None) -> None:
        self.mark("e")

    def on_train_end(self, logs: dict | None = None) -> None:
        self.mark("E")
