"""The technique that screens a simulator, and the division of its budget into design and confirmation."""

from dataclasses import dataclass

import numpy as np

from vitalfew.problem.space import Space
from vitalfew.selection.confirmation import compute_confirmation_budget
from vitalfew.sensitivity.design import check_budget
from vitalfew.sensitivity.registry import AUTO, list_techniques, select_technique
from vitalfew.study.schema import Study
from vitalfew.utils.config import compute_default_budget
from vitalfew.utils.errors import InputError


@dataclass(frozen=True)
class BudgetSettings:
    # Adaptive screening needs this many evaluations, and one more per `variables_per_evaluation` variables.
    min_adaptive_budget: int = 40
    variables_per_evaluation: int = 5
    # Under `optimize.total`, screening gets at least this many evaluations more than there are variables.
    min_budget_surplus: int = 6


SETTINGS = BudgetSettings()


class ScreeningPlan:
    """The technique and the evaluation counts for a `study` with a simulator.

    Attributes
    ----------
    budget : int
        The maximum number of evaluations, `design_size + confirmation_size`.
    technique, options
        The technique and its parsed options.
    technique_reason : str
        Why that technique was chosen.
    is_supersaturated : bool
        Whether the budget is too small for a linear model of all variables. Adaptive screening still finds a
        few active ones, because each perturbation tests a group.

    Raises
    ------
    InputError
        If the budget or another key of `study` does not suit the technique.
    """

    def __init__(self, study: Study, space: Space) -> None:
        variable_count = len(space.varying)
        self.budget = _compute_budget(study, variable_count)
        self.technique, self.technique_reason = select_technique(
            study.technique, variable_count, self.budget, is_black_box=True
        )
        name = self.technique.name
        self.options = self.technique.options.from_mapping(study.options, f"[options] of {name}")

        linear_size, min_budget = variable_count + 2, _compute_min_adaptive_budget(space)
        self.is_supersaturated = is_adaptive_screening(study) and max(min_budget, self.budget) < linear_size
        if self.is_supersaturated and self.budget < min_budget:
            raise InputError(
                f"A budget of {self.budget:,} is too small: screening {variable_count:,} variables needs at "
                f"least {min_budget:,} calls, and that only where few of them act."
            )
        checked_budget = linear_size if self.is_supersaturated else self.budget
        check_budget(space, self.technique, self.options, checked_budget)
        if self.technique.structured_design and study.blackbox and study.blackbox.earlier:
            raise InputError(f"{name} scores only a design of its own, so it cannot use blackbox.earlier.")
        if self.technique.structured_design and study.early_stop:
            raise InputError(f"early_stop needs a design that can grow, which that of {name} cannot.")

        min_size = self.technique.min_rows(variable_count, self.options, study.std)
        if min_size > self.budget:
            min_size = self.technique.min_rows(variable_count, self.options, False)
        available_count = self.budget if self.is_supersaturated else self.budget - min_size
        self.confirmation_size = min(compute_confirmation_budget(self.budget), available_count)
        self.design_size = self.budget - self.confirmation_size


def is_sample_based(study: Study) -> bool:
    """Return whether the technique of `study` takes the rows as a sample of the inputs' distribution.

    The default technique does not: it integrates its surrogate over the declared distributions.
    """
    default_names = [technique.name for technique in list_techniques() if technique.is_default]
    return study.technique not in (AUTO, *default_names)


def is_adaptive_screening(study: Study) -> bool:
    """Return whether the screening of `study` may choose each batch from the results of the earlier ones."""
    return not (is_sample_based(study) or study.early_stop or study.rounds == 1)


def _compute_budget(study: Study, variable_count: int) -> int:
    budget = study.budget or compute_default_budget(variable_count)
    if not study.total:
        return budget
    # Half of the total is left for the optimization that follows.
    surplus = SETTINGS.min_budget_surplus
    preferred_size = min(2 * variable_count + surplus, study.total)
    return min(budget, max(study.total // 2, preferred_size, variable_count + surplus))


def _compute_min_adaptive_budget(space: Space) -> float:
    if all(variable.is_discrete for variable in space.varying):
        return np.inf
    return SETTINGS.min_adaptive_budget + len(space.varying) // SETTINGS.variables_per_evaluation
