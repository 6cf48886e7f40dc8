"""What becomes of a trained model: its exports, `Predictor` and the server."""
