"""`gridsight inspect`."""

from gridsight.cli.options import with_model_options
from gridsight.settings.model import ModelSettings


@with_model_options
def inspect(settings: ModelSettings) -> None:
    """Show the model settings that were given."""
    print(settings.given())
