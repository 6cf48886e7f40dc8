"""ExperimentConfig and its YAML form. Nothing here imports TensorFlow."""
