"""Power boosting. The coordinator decides on limits, and each agent's guardian sets them."""
