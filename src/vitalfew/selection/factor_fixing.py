"""Factor fixing on the surrogates: the largest set of variables whose joint loss is within the tolerance."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Final, Literal

import numpy as np
import pandas as pd

from vitalfew.data.scores import Scores
from vitalfew.problem.box import get_design_variable_names
from vitalfew.problem.objectives import Goal
from vitalfew.problem.outputs import find_matching_columns
from vitalfew.problem.space import Space
from vitalfew.selection.confidence_bounds import (
    MAX_BOUND_TO_TOLERANCE,
    compute_analysis_confidence,
    compute_upper_bound_factor,
    count_analyses,
)
from vitalfew.selection.freeze_values import FreezeValues, get_default_values
from vitalfew.selection.loss import Loss, LossModel
from vitalfew.selection.models import OutputModel
from vitalfew.selection.predicted_goal import PredictedGoal
from vitalfew.selection.regions_of_interest import RegionsOfInterest
from vitalfew.selection.reliability import (
    describe_poor_fits,
    estimate_undetected_variance,
    find_inconclusive_reasons,
    find_suspect_inputs,
    find_unproven_inputs,
)
from vitalfew.sensitivity.dependence import find_dependent_sets
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.study.schema import SelectionSpec, Study
from vitalfew.utils.errors import InputError, format_list, format_unknown_name
from vitalfew.utils.formatting import format_percent, format_upper_bound
from vitalfew.utils.records import StoredRecord

KEPT: Final = "kept"
FROZEN: Final = "frozen"
UNDECIDED: Final = "undecided"
REQUIRED_REASON = "as the study demands"
# A status and its reason.
type Decision = tuple[Literal["kept", "frozen", "undecided"], str]
# Variables that are kept or frozen together: a single one, a group, or an inseparable set.
type Unit = tuple[str, ...]
# By output: the joint loss's "mean", and the "low" and "high" ends of its interval.
type LossByOutput = dict[str, dict[str, float]]


@dataclass(frozen=True)
class FactorFixingSettings:
    # If the surrogate leaves more than this share unexplained, keeping every variable is inconclusive.
    max_unexplained_for_keep_all: float = 0.25
    # The units that are still tried one by one after the first that does not fit into the frozen set.
    extra_attempt_count: int = 3
    # A set is not tried if the sum of its units' own losses exceeds this multiple of the tolerance.
    max_loss_sum: float = 3.0
    # A unit whose mean plus upper loss per variable exceeds this multiple of the tolerance surely matters.
    significant_loss: float = 2.0
    # Each fallback set divides the ratio of frozen to kept variables by this.
    fallback_ratio: float = 1.35
    max_fallback_count: int = 12
    # No fallback is needed if the unpredicted loss is under this share of the tolerance.
    negligible_unpredicted_share: float = 0.01
    # The expected bound from the pairs must be under this share of its limit.
    max_bound_share: float = 0.8
    # Tuned. The unpredicted loss that pairs typically measure, over its posterior mean.
    typical_unpredicted_ratio: float = 0.8
    # No confirmation has the budget to start from more outliers.
    max_outlier_count: int = 20


SETTINGS = FactorFixingSettings()


@dataclass
class Proposal(StoredRecord):
    """The variables to freeze according to the surrogates, before any test."""

    outputs: list[str]
    frozen: dict[str, Any] = field(default_factory=dict)
    # Frozen regardless of the evidence: constants, and those that the study requires.
    forced: list[str] = field(default_factory=list)
    decisions: dict[str, Decision] = field(default_factory=dict)
    loss: LossByOutput = field(default_factory=dict)
    inconclusive_reasons: list[str] = field(default_factory=list)
    # The rows that the surrogates explain least, the worst first.
    outlier_rows: list[int] = field(default_factory=list)
    # Nested smaller sets, for use if this one is rejected: the variables that stay frozen, and their loss.
    fallback_sets: list[tuple[list[str], LossByOutput]] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "outputs": "outputs",
        "frozen": "frozen",
        "forced": "forced",
        "decisions": "decisions",
        "loss": "loss",
        "doubts": "inconclusive_reasons",
        "outlying": "outlier_rows",
        "retreats": "fallback_sets",
    }

    def get_fallback(self, fallback_count: int) -> Proposal:
        """Return the proposal after `fallback_count` fallbacks."""
        if not fallback_count:
            return self
        names, loss = self.fallback_sets[fallback_count - 1]
        frozen = {name: value for name, value in self.frozen.items() if name in {*names, *self.forced}}
        decision: Decision = UNDECIDED, "paired calls found too large a loss with it among the frozen"
        decisions = self.decisions | dict.fromkeys(self.frozen.keys() - frozen.keys(), decision)
        remaining = self.fallback_sets[fallback_count:]
        return replace(self, frozen=frozen, loss=loss, decisions=decisions, fallback_sets=remaining)


def select_relevant_outputs(
    dataset: PreprocessedDataset, spec: SelectionSpec, goal: Goal | None
) -> list[str]:
    """Return the outputs that `goal` reads or `spec.outputs` names, or all of them if there are none."""
    outputs = goal.select_referenced(dataset.outputs) if goal else []
    outputs = [*outputs, *find_matching_columns(spec.outputs, dataset.outputs)]
    return list(dict.fromkeys(outputs or dataset.outputs))


def resolve_variable_names(space: Space, names: tuple[str, ...], key: str) -> set[str]:
    """Return the variables that `names`, the value of `selection.<key>`, refer to, with their groups."""
    resolved = set()
    for name in names:
        if members := space.group_members.get(name) or space.declarations.resolve_name(name):
            resolved.update(members)
        elif name in space.names:
            resolved.add(name)
        else:
            message = format_unknown_name("variable", name, [*space.names, *space.group_members])
            raise InputError(f"selection.{key}: {message}")
    groups = space.group_members.values()
    return {member for members in groups if resolved.intersection(members) for member in members}


def has_feasible_point(space: Space, frozen: dict[str, Any]) -> bool:
    """Return whether any point with the `frozen` values meets the input constraints."""
    if not any(frozen.keys() & region.names for region in space.regions):
        return True
    point = space.project_to_feasible(pd.DataFrame([space.nominal | frozen]), frozen)
    return bool(space.is_feasible(point)[0])


def propose_frozen_set(
    dataset: PreprocessedDataset,
    models: list[OutputModel],
    spec: SelectionSpec,
    study: Study | None = None,
    rows: pd.DataFrame | None = None,
    tested: Proposal | None = None,
    *,
    pair_count: int | None = None,
    scores: Scores | None = None,
) -> Proposal:
    """Find the largest set of variables that the surrogates allow to be frozen.

    Parameters
    ----------
    dataset : PreprocessedDataset
    models : list of OutputModel
    spec : SelectionSpec
    study : Study, optional
        Its goal selects the relevant outputs, the regions of interest and the values to freeze at.
    rows : DataFrame, optional
        The inputs and outputs in physical units. The last two uses of the goal need them.
    tested : Proposal, optional
        A proposal that paired evaluations have already tested. Only its variables can be frozen, at its
        values.
    pair_count : int, optional
        The number of paired evaluations that will test the result, or None if there is no simulator.
    scores : Scores, optional
        Without pairs, the intervals of the default technique's scores must clear each frozen variable. They
        are computed if they are not given.

    Returns
    -------
    Proposal
    """
    space, goal = dataset.space, study.goal if study else None
    outputs = select_relevant_outputs(dataset, spec, goal)
    models = [model for model in models if set(model.outputs) & set(outputs)]
    reasons = find_inconclusive_reasons(dataset, models, outputs)
    has_pairs = pair_count is not None
    is_test_pending = has_pairs and not tested
    proposal = Proposal(outputs, inconclusive_reasons=reasons)
    if is_test_pending:
        proposal.outlier_rows = _rank_outlier_rows(models, spec.tolerance)

    units = _find_units(space, models)
    protected = _find_protected_variables(dataset, models, units, spec, outputs, goal)
    required = resolve_variable_names(space, spec.freeze, "freeze") & set(space.varying.names)
    values, goal_values = get_default_values(dataset), None
    if study and goal and rows is not None and get_design_variable_names(space):
        goal_values = FreezeValues(PredictedGoal(study, goal, models, dataset), space, rows)
        values = goal_values.apply_rule(spec.freeze_at, values)
    suspects = find_suspect_inputs(dataset, models, spec.tolerance, is_testable=is_test_pending)
    if models and not (has_pairs or reasons):
        suspects = find_unproven_inputs(dataset, models, outputs, spec.tolerance, scores) | suspects
    if tested:
        values |= tested.frozen
        untested = (name for name in space.names if name not in tested.frozen)
        suspects = dict.fromkeys(untested, "the stored paired calls did not test it") | suspects

    units = [tuple(name for name in unit if name not in required) for unit in units]
    candidates = [unit for unit in units if unit and not protected.keys() & unit] if models else []
    regions = RegionsOfInterest(goal_values) if goal_values and not reasons else None
    analysis_count, bound_factor = count_analyses(pair_count or 0), 1.0
    if pair_count and not tested:
        bound_factor = compute_upper_bound_factor(pair_count, compute_analysis_confidence(analysis_count))
    search = _FrozenSetSearch(
        space=space,
        spec=spec,
        loss_model=LossModel(models, outputs, regions, is_testable=has_pairs),
        regions=regions,
        values=values,
        required=required,
        suspects=suspects,
        undetected_variance=0.0 if has_pairs else estimate_undetected_variance(models, outputs),
        bound_factor=bound_factor,
    )
    forced_units, selected = search.find_largest_set(candidates, forced_only=bool(reasons))
    frozen = search.get_frozen_values(selected)
    if goal_values and spec.freeze_at == "auto" and frozen and models and not (reasons or tested):
        improved = frozen | goal_values.find_significant_improvements(list(frozen))
        if improved != frozen and search.is_safe(improved):
            frozen = improved

    joint_loss = search.loss_model.compute_joint_loss(frozen) if frozen and models else None
    if joint_loss:
        proposal.loss = search.tabulate_loss(joint_loss, outputs)
        is_uncertain = joint_loss.unpredicted.max() > SETTINGS.negligible_unpredicted_share * spec.tolerance
        if is_test_pending and analysis_count > 1 and is_uncertain:
            for names in search.list_fallback_sets(selected, len(forced_units)):
                loss = search.loss_model.compute_joint_loss({name: frozen[name] for name in names})
                proposal.fallback_sets.append((names, search.tabulate_loss(loss, outputs)))

    default_reason = "the evidence is too weak" if reasons else "too little is known"
    proposal.decisions = dict.fromkeys(space.names, (UNDECIDED, default_reason))
    if not reasons:
        for unit in candidates:
            proposal.decisions |= dict.fromkeys(unit, search.explain_decision(unit, selected, joint_loss))
    proposal.decisions |= protected
    forced_reasons = {name: f"to keep at most {spec.max_keep}" for unit in forced_units for name in unit}
    _record_frozen_values(proposal, space, frozen, forced_reasons | dict.fromkeys(required, REQUIRED_REASON))
    if not frozen and not reasons and any(status == UNDECIDED for status, _ in proposal.decisions.values()):
        proposal.inconclusive_reasons = describe_poor_fits(
            models, outputs, SETTINGS.max_unexplained_for_keep_all
        )
    return proposal


def _record_frozen_values(
    proposal: Proposal, space: Space, frozen: dict[str, Any], forced_reasons: dict[str, str]
) -> None:
    """Set the frozen and the forced variables of `proposal`, constants included, in the order of `space`."""
    constants = {variable.name: variable.nominal for variable in space if variable.is_constant}
    frozen, forced_reasons = frozen | constants, forced_reasons | dict.fromkeys(constants, "it is constant")
    for name, reason in forced_reasons.items():
        proposal.decisions[name] = FROZEN, reason
    proposal.frozen = {name: frozen[name] for name in space.names if name in frozen}
    proposal.forced = [name for name in space.names if name in forced_reasons]


@dataclass
class _FrozenSetSearch:
    space: Space
    spec: SelectionSpec
    loss_model: LossModel
    regions: RegionsOfInterest | None
    # The value at which each variable would be frozen.
    values: dict[str, Any]
    # The variables in `selection.freeze`.
    required: set[str]
    # The variables that the surrogates alone cannot clear, with the reasons.
    suspects: dict[str, str]
    # The share of the variance that each variable may have within the surrogates' residuals.
    undetected_variance: float
    # The factor by which the pairs' bound will multiply the unpredicted loss.
    bound_factor: float
    unit_losses: dict[Unit, Loss] = field(default_factory=dict)

    @property
    def _free_count(self) -> int:
        return len(self.space.varying) - len(self.required)

    def get_frozen_values(self, units: list[Unit]) -> dict[str, Any]:
        return {name: self.values[name] for name in sorted(self.required.union(*units))}

    def is_safe(self, frozen: dict[str, Any]) -> bool:
        """Return whether the loss of `frozen` is within the tolerance, and the pairs should confirm that."""
        if not has_feasible_point(self.space, frozen):
            return False
        loss, tolerance = self.loss_model.compute_joint_loss(frozen), self.spec.tolerance
        upper_bound = (loss.high * self.loss_model.safety_factors).max() + self.undetected_variance * len(
            frozen
        )
        test_bounds = (
            loss.mean + (self.bound_factor - 1) * SETTINGS.typical_unpredicted_ratio * loss.unpredicted
        )
        is_confirmable = test_bounds.max() <= SETTINGS.max_bound_share * MAX_BOUND_TO_TOLERANCE * tolerance
        if not (upper_bound <= tolerance and is_confirmable):
            return False
        return not self.regions or self.regions.preserves_optimum(frozen)

    def tabulate_loss(self, loss: Loss, outputs: list[str]) -> LossByOutput:
        return {
            name: {
                "mean": float(loss.mean[index]),
                "low": float(loss.low[index]),
                "high": float(loss.high[index]),
            }
            for index, name in enumerate(self.loss_model.targets)
            if name in outputs
        }

    def find_largest_set(self, units: list[Unit], *, forced_only: bool) -> tuple[list[Unit], list[Unit]]:
        """Return the `units` that `max_keep` forces to be frozen, and all those to freeze, by rising loss."""
        frozen_sets = [{name: self.values[name] for name in unit} for unit in units]
        self.unit_losses = dict(zip(units, self.loss_model.approximate_losses(frozen_sets), strict=True))
        units = sorted(units, key=self._get_sort_key)
        kept_counts = self._free_count - np.cumsum([0, *map(len, units)])
        forced_count = min(int(np.sum(kept_counts > (self.spec.max_keep or self._free_count))), len(units))
        forced = units[:forced_count]
        if forced_only:
            return forced, forced
        sizes = range(forced_count + 1, len(units) + 1)
        extra_count = bisect_left(sizes, True, key=lambda size: not self._can_freeze(units[:size]))
        selected = units[: forced_count + extra_count]
        for unit in units[len(selected) + 1 :][: SETTINGS.extra_attempt_count]:
            if self._can_freeze([*selected, unit]):
                selected = [*selected, unit]
        return forced, selected

    def list_fallback_sets(self, selected: list[Unit], forced_count: int) -> list[list[str]]:
        """Return ever shorter prefixes of `selected`, which all include its first `forced_count` units."""
        frozen_counts = np.cumsum([0, *map(len, selected)])
        odds = frozen_counts / (self._free_count - frozen_counts).clip(1)
        sets: list[list[str]] = []
        size = len(selected)
        while len(sets) < SETTINGS.max_fallback_count:
            size = int(np.sum(SETTINGS.fallback_ratio * odds[:size] <= odds[size])) - 1
            if size < max(forced_count, 1):
                break
            sets.append(list(self.get_frozen_values(selected[:size])))
        return sets

    def explain_decision(self, unit: Unit, selected: list[Unit], joint_loss: Loss | None) -> Decision:
        loss, targets, tolerance = self.unit_losses[unit], self.loss_model.targets, self.spec.tolerance
        subject = "it" if len(unit) == 1 else f"{format_list(unit, 4)} together"
        worst = int(loss.high.argmax())
        if unit in selected:
            bound = format_upper_bound(loss.high[worst])
            return (
                FROZEN,
                f"by the surrogate, freezing {subject} loses {bound} of the variance of {targets[worst]}",
            )
        lower_bounds = loss.low + (joint_loss.low if joint_loss else 0)
        if lower_bounds.max() > tolerance:
            worst = int(lower_bounds.argmax())
            suffix = ", on top of the frozen ones" if loss.low[worst] <= tolerance else ""
            share = f"{format_percent(loss.mean[worst])} of the variance of {targets[worst]}"
            return KEPT, f"freezing {subject} would lose about {share}{suffix}"
        if reasons := [self.suspects[name] for name in unit if name in self.suspects]:
            return UNDECIDED, reasons[0]
        if self.regions and not self.regions.preserves_optimum(self.get_frozen_values([*selected, unit])):
            return KEPT, f"the surrogates need {subject} to meet the constraints near the optimum"
        share = f"{format_percent(loss.high[worst])} of the variance of {targets[worst]}"
        return UNDECIDED, f"freezing {subject} might add a loss of {share}"

    def _can_freeze(self, units: list[Unit]) -> bool:
        names = {name for unit in units for name in unit}
        if len(names) == self._free_count or self.suspects.keys() & names:
            return False
        loss_sum = np.sum([self.unit_losses[unit].mean for unit in units], axis=0).max()
        if loss_sum > SETTINGS.max_loss_sum * self.spec.tolerance:
            return False
        return self.is_safe(self.get_frozen_values(units))

    def _get_sort_key(self, unit: Unit) -> tuple[bool, float]:
        """Sort by loss per variable, with the suspects among the units that surely matter."""
        loss = float((self.unit_losses[unit].mean + self.unit_losses[unit].high).max() / len(unit))
        is_suspect = bool(self.suspects.keys() & set(unit))
        return is_suspect or loss > SETTINGS.significant_loss * self.spec.tolerance, loss


def _rank_outlier_rows(models: list[OutputModel], tolerance: float) -> list[int]:
    variance_shares = Counter[int]()
    for model in models:
        variance_shares.update(model.find_outlier_rows(tolerance))
    return [row for row, _ in variance_shares.most_common(SETTINGS.max_outlier_count)]


def _find_protected_variables(
    dataset: PreprocessedDataset,
    models: list[OutputModel],
    units: list[Unit],
    spec: SelectionSpec,
    outputs: list[str],
    goal: Goal | None,
) -> dict[str, Decision]:
    """Return the decisions of the variables that stay free regardless of their scores."""
    space, decisions = dataset.space, dict[str, Decision]()
    for name in space.varying.names:
        if any(name not in model.names for model in models):
            decisions[name] = UNDECIDED, "it did not vary in the usable rows"
    for model in models:
        for column in model.first_component.coverage.unsampled_probabilities:
            decisions[model.names[column]] = UNDECIDED, "some of its choices have no call"
    for name in goal.select_referenced(space.names) if goal else ():
        decisions[name] = KEPT, "the objective or a constraint names it"
    for output in outputs:
        for region in dataset.failure_regions.get(output, ()):
            description = region.format_description(space[region.variable])
            decisions[region.variable] = KEPT, f"it decides failure: {description}"
    for name in resolve_variable_names(space, spec.keep, "keep"):
        decisions[name] = KEPT, REQUIRED_REASON
    for unit in units:
        if protected := [name for name in unit if name in decisions]:
            for name in unit:
                decisions.setdefault(name, (KEPT, f"it goes with {protected[0]}"))
    return decisions


def _find_units(space: Space, models: list[OutputModel]) -> list[Unit]:
    """Return the declared groups, merged where inputs are exactly dependent without a constraint."""
    units = {name: tuple(members) for members in space.varying.group_members.values() for name in members}
    for model in models:
        for dependent in find_dependent_sets(model.first_component):
            if dependent.is_exact and not dependent.constraint_labels:
                names = (name for column in dependent.columns for name in units[model.names[column]])
                merged = tuple(dict.fromkeys(names))
                units |= dict.fromkeys(merged, merged)
    return list(dict.fromkeys(units.values()))
