"""Annotated H.264: encoders, and the files and servers that it goes to."""
