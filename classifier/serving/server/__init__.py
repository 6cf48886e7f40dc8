"""Implements `classifier serve`, which serves a model over HTTP."""
