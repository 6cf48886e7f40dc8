"""Implements `classifier sweep`, which trains a run per setting and fold and compares them."""
