"""The event log, and the goodput and metrics that follow from it."""
