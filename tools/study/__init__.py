"""The papers' claims, tried on a tiny model."""
