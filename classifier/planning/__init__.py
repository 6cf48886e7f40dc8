"""Builds the `Plan` of a run from its config and its data."""
