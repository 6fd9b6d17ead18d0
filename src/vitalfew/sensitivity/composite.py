"""A derived output modelled through its operands. A maximum has kinks, although each operand is smooth."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vitalfew.problem.expressions import Expression
from vitalfew.problem.output_spec import OutputSpec
from vitalfew.problem.outputs import find_matching_columns, transform_output
from vitalfew.sensitivity.fitting import FittedOutput, FittedOutputGroup, attach_surrogate
from vitalfew.sensitivity.preprocessed_dataset import PreprocessedDataset
from vitalfew.surrogates.base import Surrogate
from vitalfew.surrogates.marginal import Marginal
from vitalfew.surrogates.sobol import IndexPosterior
from vitalfew.utils.arrays import Groups, Matrix, Vector

# A composite model is slower, so its held-out MSE must be below this fraction of the direct model's.
MAX_MSE_RATIO = 0.8


@dataclass(frozen=True, eq=False)
class CompositeSurrogate(Surrogate):
    """A derived output's expression, applied to the surrogates of the outputs that it names."""

    # The model fitted to the derived output itself, which is used where the expression is not finite.
    direct: Surrogate
    operands: tuple[FittedOutputGroup, ...]
    # Maps the operands' values by name, with points on the last axis, and those points to the output.
    formula: Callable[[dict[str, Matrix], Matrix], Matrix]
    # The training inputs.
    x: Matrix
    # The RMS of its held-out errors, divided by that of `direct`.
    error_ratio: float = 1.0

    @property
    def held_out_rows(self) -> Vector:  # type: ignore[override]
        return self.direct.held_out_rows

    def predict(self, x: Matrix) -> Vector:
        return self._apply_formula(lambda model: model.predict(x), x)

    def sample_posterior(self, x: Matrix, count: int) -> Matrix:
        return self._apply_formula(lambda model: model.sample_posterior(x, count), x)

    def predict_interval(self, x: Matrix, misfit: float) -> Matrix:
        """Return the direct model's interval, scaled by `error_ratio` and centered on this prediction."""
        direct = self.direct.predict_interval(x, misfit / self.error_ratio)
        return self.predict(x) + self.error_ratio * (direct - direct[0])

    def predict_held_out_without(self, columns: Sequence[int]) -> Vector:
        x = self.x[self.held_out_rows].copy()
        x[:, list(columns)] = np.median(x[:, list(columns)], axis=0)
        return self._apply_formula(lambda model: model.predict_held_out_without(columns), x)

    def get_state(self) -> dict[str, Any]:
        """Return the direct model's state. On loading, the operands are restored and composed again."""
        return self.direct.get_state()

    @property
    def noise_share(self) -> float:
        return max(
            component.surrogate.noise_share for operand in self.operands for component in operand.components
        )

    def get_confirmation_model(self) -> CompositeSurrogate:
        operands = [
            operand.map_surrogates(lambda model: model.get_confirmation_model()) for operand in self.operands
        ]
        return replace(self, operands=tuple(operands))

    def compute_sobol_indices(
        self, marginals: Sequence[Marginal], groups: Groups, *, main: bool, seed: int
    ) -> IndexPosterior:
        # The default draws are inflated, and would give every input a positive index.
        model = self.get_confirmation_model()
        return Surrogate.compute_sobol_indices(model, marginals, groups, main=main, seed=seed)

    def _apply_formula(self, evaluate: Callable[[Surrogate], Matrix], x: Matrix) -> Matrix:
        """Apply `formula` to what `evaluate` returns for each operand's surrogates at the points `x`."""
        columns: dict[str, Matrix] = {}
        for operand in self.operands:
            values = operand.combine_components(
                [evaluate(component.surrogate) for component in operand.components]
            )
            columns |= zip(operand.outputs, np.moveaxis(values, -1, 0), strict=True)
        values = self.formula(columns, x)
        is_finite = np.isfinite(values)
        return values if is_finite.all() else np.where(is_finite, values, evaluate(self.direct))


def compose_derived_outputs(
    output_groups: list[FittedOutputGroup], dataset: PreprocessedDataset, specs: Mapping[str, OutputSpec]
) -> list[FittedOutputGroup]:
    """Return `output_groups`, with a `CompositeSurrogate` for each derived output that it predicts better."""
    group_by_output = {name: group for group in output_groups for name in group.outputs}
    for name, spec in specs.items():
        if not spec.expression or name not in group_by_output or len(group_by_output[name].outputs) > 1:
            continue
        fitted = group_by_output[name].components[0]
        composite = _build_composite(fitted, Expression(spec.expression), group_by_output, dataset, specs)
        if composite is None:
            continue
        mse, direct_mse = (
            _compute_held_out_mse(fitted, composite),
            _compute_held_out_mse(fitted, fitted.surrogate),
        )
        if mse < MAX_MSE_RATIO * direct_mse:
            composite = replace(composite, error_ratio=(mse / direct_mse) ** 0.5 or 1e-9)
            group_by_output[name] = FittedOutputGroup.from_dataset(attach_surrogate(fitted, composite))
    return [group_by_output[group.outputs[0]] for group in output_groups]


def _compute_held_out_mse(fitted: FittedOutput, model: Surrogate) -> float:
    residuals = fitted.y_raw[model.held_out_rows] - model.held_out_predictions
    return float(np.square(residuals / fitted.y_std).mean())


def _build_composite(
    fitted: FittedOutput,
    expression: Expression,
    group_by_output: Mapping[str, FittedOutputGroup],
    dataset: PreprocessedDataset,
    specs: Mapping[str, OutputSpec],
) -> CompositeSurrogate | None:
    """Return None unless every name in `expression` is an input, or an output modelled on the same rows."""
    inputs = find_matching_columns(expression.names, fitted.names)
    outputs = find_matching_columns(expression.names, dataset.outputs)
    if not outputs or not group_by_output.keys() >= set(outputs) or fitted.output in outputs:
        return None
    if not all(find_matching_columns([name], [*inputs, *outputs]) for name in expression.names):
        return None
    operands = tuple(dict.fromkeys(group_by_output[name] for name in outputs))
    held_out_rows = fitted.surrogate.held_out_rows
    for operand in operands:
        for component in operand.components:
            if component.x is not fitted.x or not np.array_equal(
                component.surrogate.held_out_rows, held_out_rows
            ):
                return None

    def evaluate(columns: dict[str, Matrix], x: Matrix) -> Matrix:
        physical = {name: transform_output(specs, name, columns[name], inverse=True) for name in outputs}
        shape = physical[outputs[0]].shape
        physical |= {name: dataset.decode_column(name, x[:, fitted.names.index(name)]) for name in inputs}
        flattened = {name: np.broadcast_to(values, shape).ravel() for name, values in physical.items()}
        values = np.asarray(expression.evaluate(flattened), float).reshape(shape)
        return transform_output(specs, fitted.output, values)

    return CompositeSurrogate(fitted.surrogate, operands, evaluate, fitted.x)
