"""The run directory: checkpoints, logs, summary and lock."""
