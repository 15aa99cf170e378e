"""Label files."""

from __future__ import annotations

from pathlib import Path

from gridsight.core.errors import SettingsError


def read_labels(path: Path) -> list[str]:
    """One label a line, or all on one line with semicolons between them."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SettingsError(f"cannot read the labels in {path} as UTF-8 text: {error}") from None
    lines = [line for line in text.splitlines() if line.strip()]
    fields = lines[0].split(";") if len(lines) == 1 else [line.split(";")[0] for line in lines]
    return [field.strip() for field in fields if field.strip()]
