"""Power boosting. The coordinator's desk decides on limits, and each node's guardian sets them."""
