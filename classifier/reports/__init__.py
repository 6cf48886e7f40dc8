"""Renders the HTML pages: a run's report, a comparison, a sweep, an audit and the playground."""
