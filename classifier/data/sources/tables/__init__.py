"""Reads tables of labels in any format, and finds what each column holds."""
