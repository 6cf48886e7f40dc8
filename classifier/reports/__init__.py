"""The HTML report of a run, and the comparison of several."""
