"""Reads a job, its hardware and its failures from what users write."""
