"""Builds the Keras models, which all return logits, and loads their weights."""
