"""Processes and devices: who runs where, and how they start and end together."""
