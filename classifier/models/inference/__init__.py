"""A network's forward pass in ONNX Runtime, which is quicker on a CPU than TensorFlow."""
