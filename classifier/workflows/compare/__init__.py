"""Implements `classifier compare`, which says whether a new model is better than an old one."""
