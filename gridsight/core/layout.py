"""The shape of a detection network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """Batch first; -1 where it is dynamic."""
    dtype: str
    """NumPy's name for it."""
    is_input: bool

    def __str__(self) -> str:
        shape = "x".join("N" if size < 0 else str(size) for size in self.shape)
        return f"{'input' if self.is_input else 'output'} '{self.name}' {shape} {self.dtype}"


@dataclass(frozen=True)
class Layout:
    input: Tensor
    coverage: Tensor
    boxes: Tensor

    @property
    def channels(self) -> int:
        return self.input.shape[1]

    @property
    def height(self) -> int:
        return self.input.shape[2]

    @property
    def width(self) -> int:
        return self.input.shape[3]

    @property
    def classes(self) -> int:
        return self.coverage.shape[1]

    @property
    def rows(self) -> int:
        return self.coverage.shape[2]

    @property
    def columns(self) -> int:
        return self.coverage.shape[3]

    @property
    def stride(self) -> int:
        return -(-self.width // self.columns)
