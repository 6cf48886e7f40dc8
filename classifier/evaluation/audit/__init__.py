"""Finds what is wrong with labelled images: wrong labels, copies, outliers and poor quality."""
