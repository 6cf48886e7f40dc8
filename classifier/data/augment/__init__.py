"""Augments training images. Each image's randomness comes from its own stateless key."""
