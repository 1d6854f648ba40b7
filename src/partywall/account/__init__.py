"""The API port's routes that tell a customer of itself, and of nobody else."""
