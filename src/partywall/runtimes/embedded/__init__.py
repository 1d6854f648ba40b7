"""Serves a model on Partywall's own engine."""
