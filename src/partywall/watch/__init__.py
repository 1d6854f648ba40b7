"""Checks that responses came from their requests, and from nothing else."""
