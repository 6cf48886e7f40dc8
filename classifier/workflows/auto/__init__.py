"""Implements `classifier auto`, which trains the best model that fits in a time budget."""
