"""Pure planners: who runs where, who holds what, and what moves. No torch."""
