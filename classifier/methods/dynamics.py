"""Logs training dynamics: the gradient norm, and how far the weights have moved."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.methods.base import Context, Method
from classifier.optim.hooks import Gradients, Weights


class Dynamics(Method):
    """Logs the gradient's norm, and the weights' distance from their initial values."""

    needs_images = False

    def __init__(self, context: Context) -> None:
        self.weights = context.trainable
        self.main_metric = context.task.main
        self.initial_weights = {
            name: tf.Variable(tf.zeros(weight.shape), trainable=False)
            for name, weight in self.weights.items()
        }
        # This holds the latest gradient norm, the sum of all norms, and that sum's rounding error.
        self.norms = tf.Variable(tf.zeros(3), trainable=False)

    def variables(self) -> Weights:
        initial = {f"dynamics/first/{name}": copy for name, copy in self.initial_weights.items()}
        return initial | {"dynamics/norms": self.norms}

    def begin(self, step: int) -> None:
        for name, copy in self.initial_weights.items():
            copy.assign(self.weights[name].numpy())

    def before_update(self, gradients: Gradients) -> Gradients:
        norm = tf.linalg.global_norm(list(gradients.values()))
        total = self.norms[1]
        # Kahan summation keeps a float32 sum accurate over many steps.
        added = norm - self.norms[2]
        self.norms.assign(tf.stack([norm, total + added, (total + added - total) - added]))
        return gradients

    def figures(self) -> dict[str, float]:
        squared_distance = dot_product = squared_norm = squared_initial_norm = 0.0
        for name, weight in self.weights.items():
            current = weight.numpy().astype(np.float64).ravel()
            initial = self.initial_weights[name].numpy().astype(np.float64).ravel()
            squared_distance += np.sum((current - initial) ** 2)
            dot_product += np.sum(current * initial)
            squared_norm += np.sum(current**2)
            squared_initial_norm += np.sum(initial**2)
        norm_product = math.sqrt(squared_norm * squared_initial_norm) or 1
        norm, total, _ = self.norms.numpy().tolist()
        return {
            "gradient_norm": norm,
            "cumulative_gradient_norm": total,
            "vector_difference_norm": math.sqrt(squared_distance),
            "cosine_distance": float(1 - dot_product / norm_product),
        }

    def describe_best(self, score: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """Returns the best checkpoint's main metric and loss on the training data."""
        scores = score("train")
        names = (self.main_metric, "loss")
        return {f"train_{name}": scores[name] for name in names if name in scores}
