"""Chooses the examples of each step, and delivers them through a `tf.data` pipeline."""
