"""Precision against recall, as SVG."""

from __future__ import annotations

from typing import Iterable, Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

_LEFT, _TOP, _SIDE, _LINE = 60, 40, 400, 20
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def precision_recall_svg(curves: Mapping[str, Iterable[tuple[float, float]]], title: str) -> bytes:
    """Each curve is its (recall, precision) points, under its name in the legend."""
    width = _LEFT + _SIDE + 70 + 8 * max(map(len, curves), default=0)
    height = _TOP + max(_SIDE, _LINE * len(curves)) + 50
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {width} {height}"})
    svg.set("style", "font: 13px sans-serif")
    SubElement(svg, "rect", width="100%", height="100%", fill="white")

    def at(recall: float, precision: float) -> tuple[float, float]:
        return _LEFT + recall * _SIDE, _TOP + (1 - precision) * _SIDE

    def line(points: Iterable[tuple[float, float]], color: str, thickness: int = 1) -> None:
        path = " ".join("{:.1f},{:.1f}".format(*at(*point)) for point in points)
        SubElement(svg, "polyline", {"points": path, "fill": "none", "stroke": color, "stroke-width": str(thickness)})

    def text(words: str, x: float, y: float, anchor: str = "middle") -> Element:
        element = SubElement(svg, "text", {"x": f"{x:.1f}", "y": f"{y:.1f}", "text-anchor": anchor})
        element.text = "".join(filter(str.isprintable, words))
        return element

    for tick in (step / 5 for step in range(6)):
        line([(tick, 0), (tick, 1)], "#ddd")
        line([(0, tick), (1, tick)], "#ddd")
        text(f"{tick:g}", at(tick, 0)[0], _TOP + _SIDE + 18)
        text(f"{tick:g}", _LEFT - 8, at(0, tick)[1] + 4, "end")
    text(title, _LEFT + _SIDE / 2, _TOP - 16)
    text("Recall", _LEFT + _SIDE / 2, _TOP + _SIDE + 40)
    text("Precision", -_TOP - _SIDE / 2, 20).set("transform", "rotate(-90)")
    for index, (name, points) in enumerate(curves.items()):
        color, level = _COLORS[index % len(_COLORS)], 1 - (index + 0.5) * _LINE / _SIDE
        line(points, color, 2)
        line([(1.04, level), (1.09, level)], color, 3)
        x, y = at(1.11, level)
        text(name, x, y + 4, "start")
    return bytes(tostring(svg, encoding="utf-8"))
