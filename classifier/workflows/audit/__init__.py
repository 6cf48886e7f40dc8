"""Implements `classifier audit`, which finds wrong labels, duplicates and poor images."""
