"""Goodput: measured, simulated and planned. No torch."""
