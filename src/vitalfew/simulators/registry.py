"""Discovery of the simulator adapters in `kinds/`."""

from importlib import import_module
from pkgutil import iter_modules

from vitalfew.simulators import kinds as package
from vitalfew.simulators.base import Simulator
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError, format_unknown_name


def list_simulator_kinds() -> list[str]:
    return sorted(module.name for module in iter_modules(package.__path__))


def create_simulator(study: Study) -> Simulator:
    """Return the adapter for `study.blackbox`. Only the module of that kind is imported."""
    assert study.blackbox
    kind = study.blackbox.kind_name
    if kind not in (known_kinds := list_simulator_kinds()):
        raise InputError(f"blackbox.kind: {format_unknown_name('kind', kind, known_kinds)}")
    return import_module(f"{package.__name__}.{kind}").SIMULATOR(study)
