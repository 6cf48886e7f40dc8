"""What becomes of a trained model: its export."""
