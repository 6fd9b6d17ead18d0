"""A request for one evaluation of a simulator: where, by which source, and for what purpose."""

from enum import StrEnum
from typing import Any, NamedTuple

# The values of a point in the order of their sorted names. A cache key also ends with the replicate index.
PointKey = tuple[Any, ...]


class Role(StrEnum):
    """Why an evaluation was requested. The values are stored in the journal."""

    # A point of a design of experiments.
    DESIGN = "design"
    # A point that differs from an evaluated one in a group of variables.
    PERTURBATION = "perturbation"
    # One of the paired evaluations or replicates that test a selection.
    CONFIRMATION = "confirmation"
    OPTIMIZATION = "optimization"
    # An evaluation that tests the simulator, its cached results or an imported table.
    CHECK = "check"
    # A result that was read from a table or from another journal, and not computed by the simulator.
    IMPORTED = "imported"
    # Not recorded, as in store format 1 and for results that were submitted without a request.
    UNKNOWN = "unknown"


class EvaluationRequest(NamedTuple):
    """One evaluation to be made.

    Attributes
    ----------
    point : tuple
        The inputs as the simulator receives them, in the order of their sorted names.
    source : str
        The fingerprint of the simulator.
    replicate_index : int
        0 for the first evaluation at `point`. Each further index is an independent evaluation there.
    seed : int or None
        The seed of the simulator's random numbers, or None if it is not given one.
    role : Role
        The purpose of the evaluation. A cached result answers a request of any role.
    """

    point: PointKey
    source: str
    replicate_index: int = 0
    seed: int | None = None
    role: Role = Role.UNKNOWN

    @property
    def cache_key(self) -> PointKey:
        """The key of the result within the journal of `source`."""
        return (*self.point, self.replicate_index)
