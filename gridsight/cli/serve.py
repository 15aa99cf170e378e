"""`gridsight serve`."""

import signal
import sys
from typing import Optional

import typer

from gridsight.cli.options import with_model_options
from gridsight.settings.loader import override
from gridsight.settings.service import ServiceSettings


@with_model_options
def serve(
    settings: ServiceSettings,
    host: Optional[str] = typer.Option(None, help="The address to listen on; by default 127.0.0.1."),
    port: Optional[int] = typer.Option(None, help="By default 8000; 0 takes a free one."),
    auth: Optional[str] = typer.Option(None, help="auto (a key, except on loopback), key or none."),
) -> None:
    """Run the REST service."""
    settings = override(settings, "options", host=host, port=port, auth=auth)
    # Importing the web framework takes seconds on a Jetson.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from gridsight.service import server

    server.serve(settings)
