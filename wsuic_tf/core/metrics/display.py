"""The name and scale of a training metric in logs, TensorBoard and the report.

Stored results and history keep the unscaled values under their keys.
"""

from collections.abc import Mapping

SELECTION_KEY = "score"
"""Ranks checkpoints. It is not displayed, since it repeats a named metric, less any penalty."""

# The metrics on CIDEr-D's scale, which papers multiply by 100.
_CIDER_TITLES = {"CIDEr": "CIDEr-D", "consensus": "consensus", "cider": "CIDEr-D reward"}


def scale_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Returns the displayed values by title. A key's prefix, such as `val/`, is kept."""
    scaled = {}
    for key, value in metrics.items():
        prefix, separator, name = key.rpartition("/")
        if name in _CIDER_TITLES:
            scaled[prefix + separator + _CIDER_TITLES[name]] = 100 * float(value)
        elif name != SELECTION_KEY:
            scaled[key] = value
    return scaled


def format_value(title: str, value: float) -> str:
    """Formats an item of `scale_metrics`."""
    if title.rpartition("/")[2] in _CIDER_TITLES.values():
        return f"{value:.1f}"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def format_metrics(metrics: Mapping[str, float], separator: str = ", ") -> str:
    """Formats unscaled `metrics` as in "CIDEr-D 315.7, distinct 0.58"."""
    items = scale_metrics(metrics).items()
    return separator.join(f"{title} {format_value(title, value)}" for title, value in items)
