"""Training methods. Each plugs into the one train step and loop through `base.Method`."""
