"""The process and its machine: devices, precision, signals, files and randomness."""
