"""One module for each section of the table. Its `run` returns rows and raw figures."""
