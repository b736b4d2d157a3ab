"""Finds the settings with which a model trains fastest."""
