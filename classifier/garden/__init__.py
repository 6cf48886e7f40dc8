"""Translates TensorFlow Model Garden's flags, config keys and stats to this package's."""
