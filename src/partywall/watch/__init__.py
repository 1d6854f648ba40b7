"""Looks for leaks in what is serving, and responds when one is found."""
