"""Making, watching, cutting and aborting process groups, on gloo and on NCCL."""
