"""The size limits above which a job is rejected before it starts."""

from vitalfew.utils.errors import InputError

LIMITS = {
    "variables": 2_000,
    "outputs": 10_000,
    "columns": 12_000,
    "rows": 10_000_000,
    "calls": 10_000_000,
    "cells": 500_000_000,
}
# A size estimated from a file's first lines is rejected only above its limit times this factor.
ESTIMATE_MARGIN = 1.5


def check_limits(*, is_estimate: bool = False, **sizes: int) -> None:
    """Raise `InputError` if one of `sizes` exceeds the entry of `LIMITS` with its name."""
    for quantity, size in sizes.items():
        if size > LIMITS[quantity] * (ESTIMATE_MARGIN if is_estimate else 1):
            size_text = f"About {float(f'{size:.2g}'):,.0f}" if is_estimate else f"{size:,}"
            raise InputError(f"{size_text} {quantity} is past the limit of {LIMITS[quantity]:,}.")
