"""Saving, loading and converting trained networks."""
