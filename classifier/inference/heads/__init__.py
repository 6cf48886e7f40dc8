"""Fits heads to a frozen backbone's features, in NumPy. Start at `fitting.py`."""
