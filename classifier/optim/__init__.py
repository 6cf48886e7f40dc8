"""Learning-rate schedules, optimizers, and what acts on gradients and weights around them."""
