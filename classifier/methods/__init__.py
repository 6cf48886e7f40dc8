"""Contains the optional training methods, which hook into training through `base.Method`."""
