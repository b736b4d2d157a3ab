"""Predicts a job's speed, memory and goodput. No torch, and no running job needs it."""
