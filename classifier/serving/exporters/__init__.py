"""Has a module for each export format, which converts a `ServedModel` and can run the result."""
