"""Holds one module for each family of models.

The config reads the families' options, so importing a family must not import TensorFlow. Each
`build` function imports TensorFlow itself.
"""
