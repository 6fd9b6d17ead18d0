"""Numeric variables that constraints treat as on or off, as `sum(f > 0) <= 2` and `x <= 10 * installed` do.

Such a constraint may be satisfied only where a variable has one exact value, which a continuous distribution
never gives. Its margin may also jump there, which gradients do not show.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from vitalfew.problem.constraints import Comparison
from vitalfew.problem.variables import Columns, Variable
from vitalfew.utils.arrays import Vector

NONSMOOTH_FUNCTIONS = ("sign", "floor", "ceil", "min", "max")


@dataclass(frozen=True)
class SwitchSettings:
    # The distance of a value just beside a threshold, as a fraction of the variable's range.
    threshold_offset: float = 1e-6
    # A margin jumps where it changes this many times more than over the next equal step.
    jump_ratio: float = 1e3
    # An off interval with a lower probability than this is oversampled.
    min_off_probability: float = 0.1
    # The probability of an oversampled off interval.
    boosted_probability: float = 0.5
    # The draws from its declared distribution in which a switch that is off may get a feasible value.
    max_release_attempts: int = 32


SETTINGS = SwitchSettings()


@dataclass(frozen=True)
class Switch:
    """A variable that is off from `low` to `high`, which may be equal."""

    variable: Variable
    low: float
    high: float
    # False where the constraint is smooth, and discrete variables force this one off.
    is_explicit: bool = True

    @property
    def name(self) -> str:
        return self.variable.name

    @cached_property
    def offset(self) -> float:
        return SETTINGS.threshold_offset * float(np.ptp(self.variable.bounds))

    @cached_property
    def is_rare(self) -> bool:
        """Whether the variable's own distribution is rarely off."""
        quantiles = self.variable.compute_quantiles(np.linspace(0.005, 0.995, 100))
        return bool(self.is_off(quantiles).mean() < SETTINGS.min_off_probability)

    def is_off(self, values: Vector) -> Vector:
        return (self.low <= values) & (values <= self.high)

    def compute_quantiles(self, probabilities: Vector) -> Vector:
        """Return the values at `probabilities` of a mixture that oversamples the off interval."""
        boost = SETTINGS.boosted_probability
        off_fractions = probabilities / boost
        off_values = self.variable.snap_values(self.low + (self.high - self.low) * off_fractions)
        remainders = (probabilities - boost) / (1 - boost)
        return np.where(off_fractions < 1, off_values, self.variable.compute_quantiles(remainders.clip(0)))

    def turn_off(self, values: Vector) -> Vector:
        """Return the nearest values that are off."""
        return np.clip(values, self.low, self.high).astype(values.dtype)

    def turn_on(self, values: Vector) -> Vector:
        """Return the nearest values that are on."""
        lowest, highest = self.variable.bounds
        is_upward = (self.high < highest) & ((self.low <= lowest) | (2 * values >= self.low + self.high))
        if self.variable.is_discrete:
            below = self.variable.get_adjacent_levels(self.low)[0]
            above = self.variable.get_adjacent_levels(self.high)[1]
        else:
            below, above = self.low - self.offset, self.high + self.offset
        on_values = self.variable.snap_values(np.where(is_upward, above, below))
        return np.where(self.is_off(values), on_values, values)

    def get_bounds(self, values: Vector) -> tuple[Vector, Vector]:
        """Return the ends of the interval around each of `values` on which the constraints are smooth."""
        # The ends keep a gap from each threshold, so that a finite difference does not cross it.
        lowest, highest = self.variable.bounds
        gap = min(self.offset, (self.high - self.low) / 4)
        off_low = self.low + gap if self.low > lowest else self.low
        off_high = self.high - gap if self.high < highest else self.high
        sides = [values < self.low, values > self.high]
        return (
            np.select(sides, [lowest, self.high + gap], off_low),
            np.select(sides, [self.low - gap, highest], off_high),
        )


def find_switches(
    constraints: Sequence[Comparison], variables: Mapping[str, Variable], probes: Mapping[str, Vector]
) -> dict[str, Switch]:
    """Find the switches among `variables`, by comparing margins at and beside each candidate threshold."""
    switches: dict[str, Switch] = {}
    for constraint in constraints:
        operands = [
            variable
            for name, variable in variables.items()
            if name in constraint.expression.names and not variable.is_constant
        ]
        has_discrete = any(variable.is_discrete for variable in operands)
        if not (has_discrete or constraint.kind in ("logical", "==") or _is_nonsmooth(constraint)):
            continue
        continuous = [variable for variable in operands if not variable.is_discrete]
        for variable in operands:
            if variable.choices or (variable.name in switches and switches[variable.name].is_explicit):
                continue
            if switch := _find_jump(constraint, variable, probes):
                switches[variable.name] = switch
            elif not variable.is_discrete and (
                switch := _find_forced_value(constraint, variable, continuous, probes)
            ):
                switches[variable.name] = replace(switch, is_explicit=not has_discrete)
    return switches


def release_switches(
    points: Columns,
    switches: list[Switch],
    is_feasible: Callable[[Columns], Vector],
    rng: np.random.Generator,
) -> Columns:
    """Undo the oversampling: redraw the `switches` that are off, in a random order at each of `points`.

    One exact value of a continuous variable has probability zero, so it remains only where the adjacent
    values are infeasible.
    """
    row_count = len(next(iter(points.values())))
    has_probability = np.array(
        [switch.variable.is_discrete or switch.low < switch.high for switch in switches]
    )
    for indices in rng.random((len(switches), row_count)).argsort(axis=0):
        masks = {
            switch: (indices == index) & switch.is_off(points[switch.name])
            for index, switch in enumerate(switches)
        }
        turned_on = {
            switch.name: np.where(mask, switch.turn_on(points[switch.name]), points[switch.name])
            for switch, mask in masks.items()
        }
        is_releasable = has_probability[indices] | is_feasible(points | turned_on)
        is_pending = np.any(list(masks.values()), axis=0) & is_releasable
        for _ in range(SETTINGS.max_release_attempts):
            if not is_pending.any():
                break
            redrawn = {}
            for switch, mask in masks.items():
                values = switch.variable.compute_quantiles(rng.random(row_count))
                redrawn[switch.name] = np.where(mask, values, points[switch.name])
            is_accepted = is_pending & is_feasible(points | redrawn)
            points = points | {name: np.where(is_accepted, redrawn[name], points[name]) for name in redrawn}
            is_pending &= ~is_accepted
    return points


def _is_nonsmooth(constraint: Comparison) -> bool:
    nodes = (node for side in (constraint.smaller, constraint.larger) for node in ast.walk(side.tree))
    return any(
        isinstance(node, ast.Compare) or (isinstance(node, ast.Name) and node.id in NONSMOOTH_FUNCTIONS)
        for node in nodes
    )


def _compute_margin(
    constraint: Comparison, probes: Mapping[str, Vector], fixed_values: Mapping[str, float]
) -> Vector:
    """Return the margin at `probes` with `fixed_values` substituted, and NaN where it is not finite."""
    row_count = len(next(iter(probes.values())))
    fixed_columns = {name: np.full(row_count, value) for name, value in fixed_values.items()}
    with np.errstate(all="ignore"):
        margin = constraint.compute_margin({**probes, **fixed_columns})[..., 0]
    return np.where(np.isfinite(margin), margin, np.nan)


def _find_jump(constraint: Comparison, variable: Variable, probes: Mapping[str, Vector]) -> Switch | None:
    """Return the switch that is off on the side of each jump with the larger margin, if there is a jump."""
    lowest, highest = variable.bounds
    offset = SETTINGS.threshold_offset * (highest - lowest)
    nodes = ast.walk(constraint.expression.tree)
    constants = {node.value for node in nodes if isinstance(node, ast.Constant)}
    numbers = {sign * value for value in constants if isinstance(value, int | float) for sign in (1, -1)}
    thresholds = sorted(
        float(value) for value in {0, lowest, highest, *numbers} if lowest <= value <= highest
    )
    low, high = lowest, highest
    for threshold in thresholds:
        values = threshold + offset * np.arange(-2, 3)
        margins = [_compute_margin(constraint, probes, {variable.name: value}) for value in values]
        is_worse_below = threshold > lowest and _has_drop(*margins[2::-1])
        is_worse_above = threshold < highest and _has_drop(*margins[2:])
        # With a strict comparison, the threshold itself lies on the worse side.
        if not (is_worse_below or is_worse_above) and lowest < threshold < highest:
            is_worse_above, is_worse_below = _has_drop(*margins[1:4]), _has_drop(*margins[3:0:-1])
            if is_worse_below != is_worse_above:
                threshold += offset if is_worse_below else -offset
        if low <= threshold <= high:
            if is_worse_below:
                low = threshold
            if is_worse_above:
                high = threshold
    if variable.is_discrete:
        # Shrink the off interval to the levels inside it.
        nearest_low, nearest_high = variable.snap_values(np.array([low, high])).tolist()
        low = nearest_low if nearest_low >= low else variable.get_adjacent_levels(nearest_low)[1]
        high = nearest_high if nearest_high <= high else variable.get_adjacent_levels(nearest_high)[0]
    if low > high or (low, high) == (lowest, highest):
        return None
    return Switch(variable, low, high)


def _has_drop(first: Vector, second: Vector, third: Vector) -> bool:
    """Return whether margins at three equally spaced values mostly jump down between the first two."""
    change = abs(first - second)
    is_jump = change > SETTINGS.jump_ratio * abs(second - third) + 1e-9 * (abs(first) + abs(second))
    # A continuous margin that becomes flat, as that of a maximum does, changes by less than this.
    is_jump &= change > SETTINGS.jump_ratio * SETTINGS.threshold_offset * np.nan_to_num(abs(second)).mean()
    return bool(np.sign(first - second)[is_jump].sum() > 0)


def _find_forced_value(
    constraint: Comparison, variable: Variable, continuous: list[Variable], probes: Mapping[str, Vector]
) -> Switch | None:
    """Return a switch at zero or a bound, if some `probes` are feasible there and on neither side of it."""
    lowest, highest = variable.bounds
    offset = SETTINGS.threshold_offset * (highest - lowest)
    # In `x + y <= installed` the other variables must be off too. In `x <= y`, one that is on relaxes it.
    all_off = {other.name: float(np.clip(0, *other.bounds)) for other in continuous}
    one_on = [{key: all_off[key] for key in all_off if key != name} for name in all_off]
    unchanged: dict[str, float] = {}
    for value in dict.fromkeys([float(np.clip(0, lowest, highest)), lowest, highest]):
        sides = [side for side in (value - offset, value + offset) if lowest <= side <= highest]
        for contexts in ([unchanged], [all_off, unchanged, *one_on]):
            is_forced = _compute_margin(constraint, probes, contexts[0] | {variable.name: value}) >= 0
            for context, side in product(contexts, sides):
                if is_forced.any():
                    is_forced &= _compute_margin(constraint, probes, context | {variable.name: side}) < 0
            if is_forced.any():
                return Switch(variable, value, value)
    return None
