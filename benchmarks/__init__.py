"""The parts of `scripts/bench`. docs/performance.md gives the method."""
