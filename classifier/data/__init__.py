"""Reads labelled images from each kind of source, and makes training batches from them."""
