"""Tables for the terminal, and pages with charts."""
