"""Units, in bytes and in seconds."""

GIB = 2**30
HOUR = 3600.0
DAY = 24 * HOUR
