"""A design of experiments: the points to evaluate, and the metadata that its technique needs."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from vitalfew.data.point_table import PointTable
from vitalfew.designs.constrained import fill_feasible_regions
from vitalfew.designs.hypercube import build_latin_hypercube
from vitalfew.problem.space import Space
from vitalfew.sensitivity.registry import check_categories, select_technique
from vitalfew.sensitivity.technique import DesignRequest, Options, OptionValue, Technique
from vitalfew.utils.errors import InputError, format_count, format_list
from vitalfew.utils.limits import check_limits


@dataclass(frozen=True, eq=False)
class Design:
    """The points at which to call a black box, as `sample` returns them and `score` takes them.

    Attributes
    ----------
    points : DataFrame
        One row a call and one column a variable, in the variables' own units. Derived inputs have columns
        too, and an inactive variable is at its nominal value.
    technique, reason : str
        Which technique will score the calls, and why.
    seed, std, options
        As given to `sample`. A fresh seed is recorded here.

    Examples
    --------
    >>> design = vitalfew.sample({"span": (8, 12), "metal": ["steel", "alu"]}, budget=10)
    >>> list(design.points), design.seed
    (['span', 'metal'], 100)
    """

    # The sampled points, before inactive variables are reset and derived inputs are added.
    raw_points: pd.DataFrame = field(repr=False)
    space: Space = field(repr=False)
    technique: str
    reason: str
    seed: int
    std: bool
    options: dict[str, OptionValue]
    # None for a Latin hypercube, which any technique for tables can score.
    layout: dict[str, Any] | None = field(default=None, repr=False)

    @cached_property
    def points(self) -> pd.DataFrame:
        return PointTable(self.space.add_derived_inputs(self.space.reset_inactive(self.raw_points)))


def check_budget(space: Space, technique: Technique, options: Options, budget: int) -> None:
    """Raise `InputError` unless `technique` can sample `space` with `budget` calls."""
    input_count = len(space.varying)
    if not input_count:
        raise InputError("No variable varies: every range has equal bounds.")
    check_limits(calls=budget, cells=budget * len(space))
    check_categories(technique, space.varying)
    if technique.structured_design and space.regions:
        raise InputError(
            f"{technique.name} moves each variable on its own, which would violate "
            f"{format_list(space.regions[0].constraint_labels)}. "
            'Use technique = "auto", or declare a derived input in place of the constraint.'
        )
    min_rows = technique.min_rows(input_count, options, False)
    if budget < min_rows:
        raise InputError(
            f"A budget of {budget:,} is too small: {technique.name} needs at least {min_rows:,} calls for "
            f"{format_count(input_count, 'variable')}, and "
            f"{technique.min_rows(input_count, options, True):,} with std."
        )


def build_design(
    space: Space, budget: int, name: str, user_options: dict[str, OptionValue], *, seed: int, std: bool
) -> Design:
    """Sample at most `budget` points of `space` for the technique that `name` selects.

    The design is a Latin hypercube, unless the technique has a structured design. With `std`, that design
    includes the replicates for a standard deviation if `budget` allows them.
    """
    input_count = len(space.varying)
    technique, reason = select_technique(name, input_count, budget, is_black_box=True)
    options = technique.options.from_mapping(user_options, technique.name)
    check_budget(space, technique, options, budget)
    if technique.structured_design is None:
        unit, layout = build_latin_hypercube(input_count, budget, seed), None
    else:
        with_std = std and budget >= technique.min_rows(input_count, options, True)
        request = DesignRequest(space.varying, budget, seed, with_std)
        unit, layout = technique.structured_design.build(request, options)
    points = space.unit_to_points(unit)
    if space.regions:
        points = fill_feasible_regions(space, points, seed)
    return Design(points, space, technique.name, reason, seed, std, user_options, layout)
