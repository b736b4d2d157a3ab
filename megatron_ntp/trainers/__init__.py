"""One folder for each training loop that the engine can run."""
