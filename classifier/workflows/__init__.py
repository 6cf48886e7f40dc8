"""Implements the commands that combine the other packages. None has training code of its own."""
