"""Reads YAML config files, and merges them with their base files and overrides."""
