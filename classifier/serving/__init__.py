"""Puts a trained model to use: the exports, `Predictor` and the HTTP server."""
