"""Prefect flows. Prefect itself is imported when a flow is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import vitalfew.tasks  # noqa: F401 (turns Prefect's telemetry off)

if TYPE_CHECKING:
    from vitalfew.flows.scheduled import screen_changed
    from vitalfew.flows.studies import optimize, screen

__all__ = ["optimize", "screen", "screen_changed"]
_FLOW_MODULES = {"optimize": "studies", "screen": "studies", "screen_changed": "scheduled"}


def __getattr__(name: str) -> Any:
    if name not in _FLOW_MODULES:
        raise AttributeError(f"module 'vitalfew.flows' has no attribute {name!r}")
    return getattr(import_module(f"vitalfew.flows.{_FLOW_MODULES[name]}"), name)
