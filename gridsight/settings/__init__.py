"""Strict settings, and readers of other products' files."""
