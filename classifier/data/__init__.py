"""Sources of labelled images, and the batches made from them."""
