"""Video input: files and cameras, through software or hardware decoders."""

from gridsight.media.video.video import Video, open_video

__all__ = ["Video", "open_video"]
