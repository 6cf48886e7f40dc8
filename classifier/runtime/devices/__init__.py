"""Sets up distribution strategies, workers, GPUs and TPUs."""
