"""Manages the process and its machine: devices, precision, signals, files and randomness."""
