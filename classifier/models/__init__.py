"""Keras models that return logits."""
