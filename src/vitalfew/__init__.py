"""Find the vital few variables of a design space before an optimizer spends calls on the rest."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vitalfew.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from vitalfew.api.assessment import Assessment
    from vitalfew.api.loading import load
    from vitalfew.api.optimizer import Optimizer
    from vitalfew.api.screening import assess, sample, score
    from vitalfew.prediction.predictor import Prediction
    from vitalfew.prediction.regressor import Regressor
    from vitalfew.report.result import Result
    from vitalfew.sensitivity.design import Design
    from vitalfew.tables.read import read_table
    from vitalfew.workflow.run import Run, history, open_run

__all__ = [
    "Assessment",
    "Design",
    "InputError",
    "Optimizer",
    "Prediction",
    "Regressor",
    "Result",
    "Run",
    "RunError",
    "assess",
    "history",
    "load",
    "open_run",
    "read_table",
    "sample",
    "score",
]

# Loaded on first use, so that commands and worker processes start without pandas and SciPy.
_MODULE_NAMES = {
    "Assessment": "api.assessment",
    "Design": "sensitivity.design",
    "Optimizer": "api.optimizer",
    "Prediction": "prediction.predictor",
    "Regressor": "prediction.regressor",
    "Result": "report.result",
    "Run": "workflow.run",
    "assess": "api.screening",
    "history": "workflow.run",
    "load": "api.loading",
    "open_run": "workflow.run",
    "read_table": "tables.read",
    "sample": "api.screening",
    "score": "api.screening",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("vitalfew")
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'vitalfew' has no attribute {name!r}")
    return getattr(import_module(f"vitalfew.{_MODULE_NAMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
