"""Implements `classifier label`, a local web app for labelling images."""
