"""Parameters from hosts to guests, and gradients back."""
