"""Contains the train step, the training loop, and the code that starts and finishes a run."""
