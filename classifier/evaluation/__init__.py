"""Computes a model's outputs for each example, and the scores that follow from those outputs."""
