"""Runs a Keras 3 model inside a `tf_keras` model, so that nothing else has to know about it.

`custom.py` is the only user of this package. `tf_keras` layers own a copy of each weight, and the
Keras 3 model is only ever called statelessly, with the values of those copies.
"""
