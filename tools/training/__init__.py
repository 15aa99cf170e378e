"""Trains, exports and tunes a DetectNet_v2. See docs/training.md."""
