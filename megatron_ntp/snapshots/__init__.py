"""Snapshots of the training state, and the way back from them."""
