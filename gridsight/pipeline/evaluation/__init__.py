"""Runs a model over labelled photos: to score it, or to tune its settings."""
