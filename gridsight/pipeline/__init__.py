"""Batching and camera supervision, shared by `serve` and `detect`."""
