"""Photos and video: decoding, drawing and encoding."""
