"""Computes the geometry of line charts, which `layout.html` draws, and the confusion heatmap."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from classifier.evaluation.pictures import data_url

# These are the edges of the plot area, within the template's view box of 420 x 226.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 410, 10, 190
_MAX_LINE_POINTS = 400
_MAX_HEATMAP_SIDE = 250
_BLUE = (37, 99, 235)
_RED = (220, 38, 38)
COLOUR_COUNT = 8  # the CSS classes c0 to c7 in `results.css`
GREY = 7


@dataclasses.dataclass(frozen=True)
class Series:
    """Holds one line of a chart, or one set of scattered points."""

    name: str
    points: Sequence[tuple[float, float]]
    colour: int  # below COLOUR_COUNT
    is_dashed: bool = False
    is_scatter: bool = False


class Chart(NamedTuple):
    """Holds a chart in SVG coordinates, ready for the `draw` macro of `layout.html`."""

    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]  # each tick's position and text
    y_ticks: list[tuple[float, str]]
    stops: list[float]  # the x positions at which the run was interrupted
    lines: list[tuple[Series, list[tuple[float, float]]]]


def make_chart(
    title: str,
    all_series: Sequence[Series],
    stops: Sequence[float] = (),
    x_label: str = "epoch",
    is_percentage: bool = False,
    starts_at_zero: bool = True,
) -> Chart | None:
    """Lays out a chart, or returns None if no series has any points.

    `stops` are x values to mark with a vertical line. `is_percentage` labels the y axis in
    percent, and `starts_at_zero` makes the x axis include zero.
    """
    drawn = [(series, _downsample(series)) for series in all_series if series.points]
    if not drawn:
        return None
    xs, ys = np.concatenate([points for _, points in drawn]).T
    x_ticks = axis_ticks(xs.min(initial=0 if starts_at_zero else np.inf), xs.max())
    y_ticks = axis_ticks(ys.min(), ys.max())

    def svg_x(value: float) -> float:
        return round(float(np.interp(value, (x_ticks[0], x_ticks[-1]), (_LEFT, _RIGHT))), 1)

    def svg_y(value: float) -> float:
        return round(float(np.interp(value, (y_ticks[0], y_ticks[-1]), (_BOTTOM, _TOP))), 1)

    def y_text(value: float) -> str:
        return f"{100 * value:.4g}%" if is_percentage else f"{value:,.6g}"

    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=[(svg_x(tick), f"{tick:,g}") for tick in x_ticks],
        y_ticks=[(svg_y(tick), y_text(tick)) for tick in y_ticks],
        stops=sorted({svg_x(stop) for stop in stops}),
        lines=[(series, [(svg_x(x), svg_y(y)) for x, y in points]) for series, points in drawn],
    )


def confusion_heatmap(confusions: list[list[int]], class_count: int) -> str:
    """Returns a picture of the confusion matrix as a data URL: blue is correct, and red is wrong.

    Each item of `confusions` is a true class, a predicted class and a count. Where several classes
    share a pixel, the pixel shows the largest of their row-normalised counts.
    """
    true, predicted, counts = np.array(confusions).T
    fractions = counts / np.bincount(true, counts)[true]
    side = min(class_count, _MAX_HEATMAP_SIDE)
    rows = true * side // class_count
    columns = predicted * side // class_count
    # Channel 0 holds the correct predictions, and channel 1 the wrong ones.
    intensity = np.zeros((side, side, 2))
    np.maximum.at(intensity, (rows, columns, (true != predicted).astype(int)), np.sqrt(fractions))
    is_correct = intensity[..., :1] >= intensity[..., 1:]
    colours = np.where(is_correct, _BLUE, _RED)
    pixels = 255 + intensity.max(axis=2, keepdims=True) * (colours - 255)
    return data_url(Image.fromarray(pixels.astype(np.uint8)))


def _downsample(series: Series) -> np.ndarray:
    """Returns a series' points. A long line is shortened by averaging consecutive points."""
    points = np.array(series.points, float)
    if len(points) <= _MAX_LINE_POINTS or series.is_scatter:
        return points
    return np.array([chunk.mean(axis=0) for chunk in np.array_split(points, _MAX_LINE_POINTS)])


def axis_ticks(low: float, high: float) -> list[float]:
    """Returns about five evenly spaced round numbers that span `low` to `high`."""
    if math.isclose(low, high, rel_tol=1e-5):
        low = min(low, 0)
        high = max(high, 0) or 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5.01)
    first = math.floor(low / step + 1e-6)
    last = math.ceil(high / step - 1e-6)
    return [step * index for index in range(first, last + 1)]
