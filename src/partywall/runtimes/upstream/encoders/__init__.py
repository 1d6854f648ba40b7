"""Serves a model that embeds or ranks on an upstream engine."""
