"""One run in W&B and TensorBoard for each launch, whichever ranks and nodes come and go.

A rank's calls of a logger (`compat.remote_loggers`) go to the coordinator (`relay`), which keeps
those of steps that count (`spool`) for a process that makes them (`writer`).
"""
