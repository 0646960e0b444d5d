"""Turning dropout into mask inputs, for Monte Carlo dropout."""
