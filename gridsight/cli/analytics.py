"""The options for videos that `detect` and `serve` share."""

from typing import Any, Dict, List, Optional, TypeVar

import typer
from typing_extensions import Annotated

from gridsight.core.errors import SettingsError
from gridsight.settings.analytics import AnalyticsSettings

Settings = TypeVar("Settings", bound=AnalyticsSettings)


def _option(name: str, text: str, metavar: Optional[str] = None) -> Any:
    return typer.Option(name, help=text, metavar=metavar, show_default=False, rich_help_panel="Video")


Track = Annotated[bool, _option("--track", "Give each object a lasting id.")]
MotionGate = Annotated[bool, _option("--motion-gate", "Skip the model while the picture is still.")]
Zones = Annotated[
    Optional[List[str]], _option("--zone", "Count who is in this polygon; X and Y are 0..1.", "NAME:X,Y,X,Y,X,Y...")
]
Lines = Annotated[Optional[List[str]], _option("--line", "Count who crosses; X and Y are 0..1.", "NAME:X,Y,X,Y")]


def given_analytics(
    track: bool, motion_gate: bool, zones: Optional[List[str]], lines: Optional[List[str]]
) -> AnalyticsSettings:
    values = {
        "track": track,
        "motion_gate": motion_gate,
        "zones": [_region("--zone", text) for text in zones or ()],
        "lines": [_region("--line", text) for text in lines or ()],
    }
    return AnalyticsSettings.parse({key: value for key, value in values.items() if value}, "options")


def overridden(settings: Settings, options: AnalyticsSettings) -> Settings:
    return settings.model_copy(update={key: getattr(options, key) for key in options.model_fields_set})


def _region(option: str, text: str) -> Dict[str, Any]:
    name, _, listed = text.rpartition(":")
    numbers = listed.replace(",", " ").split()
    if not name or len(numbers) % 2:
        raise SettingsError(
            f"{option} takes a name and pairs of x,y from 0 to 1, such as door:0,0.5,1,0.5; not '{text}'"
        )
    return {"name": name, "points": list(zip(numbers[::2], numbers[1::2]))}
