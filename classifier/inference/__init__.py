"""Runs trained models: a model is an encoder, a head and decisions.

Start at `opening.open_model`. Nothing here imports TensorFlow: `network.py` reaches the Keras
engine lazily, for GPUs, users' own models and the first conversion of a network.
"""
