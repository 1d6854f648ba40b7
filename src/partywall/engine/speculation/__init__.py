"""Speculative decoding that changes no bit.

A step also computes some guessed tokens. The sampler is keyed by position, so a guess is accepted
only if it is the very token that is sampled. Every guess comes from its own request alone.
"""
