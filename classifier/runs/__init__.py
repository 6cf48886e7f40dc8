"""Manages the run directory: its checkpoints, logs, summary and lock."""
