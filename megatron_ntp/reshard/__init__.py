"""Parameters from healthy replicas to degraded ones, and gradients back."""
