"""Power boosting. The coordinator's desk decides on limits, and each agent's guardian sets them."""
