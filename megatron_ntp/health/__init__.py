"""What a rank notices about itself and its GPU."""
