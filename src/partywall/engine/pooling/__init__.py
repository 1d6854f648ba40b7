"""Encoders: models that give one vector or one score for a whole input, and keep no state."""
