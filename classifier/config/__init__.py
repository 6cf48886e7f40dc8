"""Defines `ExperimentConfig` and reads it from YAML. This package never imports TensorFlow."""
