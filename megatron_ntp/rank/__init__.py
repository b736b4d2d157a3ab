"""The life of a rank: its generations, its two roles, and the features that it accepts."""
