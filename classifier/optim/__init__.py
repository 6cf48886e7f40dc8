"""Holds the learning-rate schedules, the optimizers, and the hooks that run around an update."""
