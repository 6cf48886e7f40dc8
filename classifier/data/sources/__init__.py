"""Holds a reader for each kind of data source. Each reader returns `Examples`."""
