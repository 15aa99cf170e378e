"""Errors whose message is written for the user: it names the cause and, where there is one, the remedy."""


class GridsightError(Exception):
    """Base of every error that gridsight raises on purpose."""


class SettingsError(GridsightError):
    """A setting, flag or configuration file is wrong."""


class ModelError(GridsightError):
    """A model or engine cannot be read, built or loaded."""


class DeviceError(GridsightError):
    """The GPU or its libraries are missing, unusable or have failed."""


class InputError(GridsightError):
    """A photo, video or array cannot be used."""


class TooLargeError(InputError):
    """An input is past a stated limit."""


class BusyError(GridsightError):
    """A queue is full; the same request may succeed later."""
