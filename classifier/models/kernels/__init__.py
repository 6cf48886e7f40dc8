"""Computes some layers' gradients faster than TensorFlow does on a CPU."""
