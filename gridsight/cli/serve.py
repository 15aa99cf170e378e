"""`gridsight serve`."""

import gc
import itertools
import os
import signal
from typing import List, Optional

import typer
from typing_extensions import Annotated

from gridsight.cli import analytics
from gridsight.cli.options import with_model_options
from gridsight.core.errors import SettingsError
from gridsight.settings.camera import CameraSettings
from gridsight.settings.loader import override
from gridsight.settings.service import ServiceSettings


@with_model_options
def serve(
    settings: ServiceSettings,
    sources: Annotated[
        Optional[List[str]], typer.Argument(metavar="SOURCE", help="Cameras' URLs, video files or devices.")
    ] = None,
    host: Annotated[Optional[str], typer.Option(help="The address to listen on; by default 127.0.0.1.")] = None,
    port: Annotated[Optional[int], typer.Option(help="By default 8000; 0 takes a free one.")] = None,
    auth: Annotated[Optional[str], typer.Option(help="auto (a key, except on loopback), key or none.")] = None,
    loop: Annotated[bool, typer.Option("--loop", help="Repeat each SOURCE that is a file.")] = False,
    max_fps: Annotated[Optional[float], typer.Option(help="The most frames a second from each SOURCE.")] = None,
    shard: Annotated[Optional[str], typer.Option(metavar="k/N", help="Run part k of N of the cameras.")] = None,
    track: analytics.Track = False,
    motion_gate: analytics.MotionGate = False,
    zones: analytics.Zones = None,
    lines: analytics.Lines = None,
) -> None:
    """Run the service: the REST API, cameras and the web page."""
    settings = override(settings, "options", host=host, port=port, auth=auth, shard=shard)
    if not sources and (loop or max_fps is not None):
        raise SettingsError("--loop and --max-fps apply to a SOURCE; in the settings file, use a camera's own keys")
    for source in sources or ():
        if "://" not in source and source.lower().endswith((".yaml", ".yml")):
            raise SettingsError(f"a SOURCE is a camera or a video; for a settings file, write --config {source}")
    taken = {camera.id for camera in settings.cameras}
    free_ids = (id for number in itertools.count(1) if (id := f"camera{number}") not in taken)
    cameras = [
        CameraSettings.parse({"id": id, "source": source, "loop": loop, "max_fps": max_fps}, id)
        for source, id in zip(sources or (), free_ids)
    ]
    options = analytics.given_analytics(track, motion_gate, zones, lines)
    cameras = [analytics.overridden(camera, options) for camera in (*settings.cameras, *cameras)]
    if options.model_fields_set and not cameras:
        raise SettingsError("the Video options need a SOURCE or a configured camera; through the API, send their keys")
    settings = settings.model_copy(update={"cameras": cameras})
    # Importing the web framework takes seconds on a Jetson, and may swallow an exception that a signal raises.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # What imports make is kept for good, so the collector would walk it again and again in vain.
    gc.disable()
    from gridsight.service import server

    gc.freeze()
    gc.enable()
    server.serve(settings)
