"""Formatting numbers for messages and reports."""

from collections.abc import Collection, Mapping
from math import floor, isfinite, log10
from typing import Any

from vitalfew.utils.errors import format_list

PREFIXES = dict(zip(range(-15, 15, 3), ("f", "p", "n", "µ", "m", "", "k", "M", "G", "T"), strict=True))
# Only bare SI units take a prefix: one on mm or m² would mislead.
PREFIXABLE_UNITS = {"A", "F", "H", "Hz", "J", "N", "Pa", "S", "V", "W", "Ω", "m", "s", "Nm", "N/m"}


def format_value(value: Any, unit: str = "", digits: int = 6) -> str:
    """Format `value` in engineering notation: 3.21559 µF, or 2,100,000 if `unit` takes no SI prefix."""
    if not isinstance(value, float):
        return f"{value} {unit}".strip()
    value, unit = float(f"{value:.{digits}g}"), "Ω" if unit.lower() == "ohm" else unit
    if unit in PREFIXABLE_UNITS and isfinite(value) and value and not 0.1 <= abs(value) < 1e4:
        power = 3 * floor(log10(abs(value)) / 3)
        # Metres and seconds take no prefix above 1.
        if power in PREFIXES and (power < 0 or unit not in ("m", "s")):
            return f"{value / 10**power:.{digits}g} {PREFIXES[power]}{unit}"
    style = ",.15g" if 1e4 <= abs(value) < 1e9 else f".{digits}g"
    return f"{value:{style}} {unit}".strip()


def format_percent(share: float) -> str:
    if share < 1e-4:
        return "under 0.01%"
    return f"{100 * share:.2g}%" if share < 0.0995 else f"{share:.0%}"


def format_upper_bound(share: float) -> str:
    return format_percent(share) if share < 1e-4 else f"at most {format_percent(share)}"


def format_named_values(values: Mapping[str, Any], units: Mapping[str, str], max_items: int) -> str:
    """Return 'R = 56 kΩ and gain = 55 dB'. The elements of a vector take its unit."""
    items = []
    for name in sort_scalars_first(values, max_items):
        unit = units.get(name) or units.get(name.partition("[")[0], "")
        items.append(f"{name} = {format_value(values[name], unit)}")
    return format_list(items, max_items)


def sort_scalars_first(names: Collection[str], max_items: int) -> list[str]:
    """If there are more than `max_items` names, move vector elements last, so that truncation drops them."""
    return sorted(names, key=lambda name: len(names) > max_items and name.endswith("]"))
