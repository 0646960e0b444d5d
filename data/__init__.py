"""Labelled sets and their splits."""
