"""The result of a calibration: the fit's residuals, and what the measurements determine of the variables."""

from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd

from vitalfew.optimize.confidence_region import ConfidenceRegion
from vitalfew.optimize.identifiability import describe_identifiability
from vitalfew.optimize.models.residuals import Residuals
from vitalfew.optimize.result import OptimizationResult, SelectedDesign
from vitalfew.problem.box import extract_point
from vitalfew.problem.outputs import OUTPUT_TRANSFORMS
from vitalfew.utils.parallel import limit_blas_threads
from vitalfew.utils.records import Document


class FitResult(OptimizationResult):
    def select_design(self) -> SelectedDesign:
        """Replicates decide only feasibility. The residuals' own model accounts for noise in the fit."""
        if self.history.is_stochastic and self.goal.constraints:
            return self._select_best_estimate()
        return self._select_best_observation()

    @cached_property
    def analysis(self) -> tuple[pd.DataFrame, Document]:
        """A table with one row per measurement, and the keys of `Run.fit`."""
        assert self.goal.match
        with limit_blas_threads():
            residuals = Residuals(self.goal.match, self.dataset.columns)
            region = ConfidenceRegion(self.history, residuals, self.select_design().row)
            table = _build_residual_table(residuals, region)
            rms = (table[["residual", "noise"]] ** 2).groupby(table["output"], sort=False).mean() ** 0.5
            return table, {
                "rmse": rms["residual"].to_dict(),
                "noise": rms["noise"].dropna().to_dict(),
                **_describe_variables(region),
                "alternatives": self._describe_alternatives(residuals, region),
                "unresolved": _describe_unresolved_choices(region),
                **_describe_outputs(residuals, region),
            }

    def _describe_noise(self) -> Document:
        """The noise is reported with the fit."""
        return {}

    def _describe_alternatives(self, residuals: Residuals, region: ConfidenceRegion) -> list[Document]:
        points = self.space.add_derived_inputs(self.dataset.points)
        names = [output.name for output in residuals.match.outputs]
        counts, alternatives = np.bincount(residuals.output_indices), []
        for fit in region.alternatives:
            errors = residuals.values[fit.problem.row] * residuals.units
            rmse = np.sqrt(np.bincount(residuals.output_indices, errors**2) / counts).tolist()
            point = extract_point(points, fit.problem.row)
            alternatives.append({"point": point, "rmse": dict(zip(names, rmse, strict=True))})
        return alternatives


def _build_residual_table(residuals: Residuals, region: ConfidenceRegion) -> pd.DataFrame:
    """`residual` and `noise` are on the scale of the output's transform, and the rest in its unit."""
    outputs, noise_model = residuals.match.outputs, region.noise_model
    errors, fitted = residuals.values[region.best.problem.row] * residuals.units, []
    for index, output in enumerate(outputs):
        scaled = output.scaled_values + errors[residuals.output_indices == index]
        fitted.append(OUTPUT_TRANSFORMS[output.transform][1](scaled) if output.transform else scaled)
    measured = [float(output.values[index] or 0) for output in outputs for index in output.measured_indices]
    return pd.DataFrame(
        {
            "output": [outputs[index].name for index in residuals.output_indices],
            "point": np.concatenate([output.measured_indices for output in outputs]),
            "measured": measured,
            "fitted": np.concatenate(fitted),
            "residual": errors,
            "noise": np.where(noise_model.is_default_noise, np.nan, noise_model.noise * residuals.units),
        }
    )


def _describe_variables(region: ConfidenceRegion) -> Document:
    encoding, free = region.best.problem.encoding, region.best.problem.free
    names = [encoding.box.names[index] for index in encoding.variable_indices[free]]
    bounds = encoding.decode_columns(region.bounds.clip(0, 1), names)
    description = {
        "low": {name: float(ends[0]) for name, ends in bounds.items()},
        "high": {name: float(ends[1]) for name, ends in bounds.items()},
        **describe_identifiability(region.best.information, names),
        "determined": list(compress(names, region.is_identifiable)),
    }
    if region.noise_model.poorly_fitted:
        # The Jacobian at a wrong minimum says nothing about the right one.
        description |= {"inseparable": [], "fixable": []}
    return description


def _describe_unresolved_choices(region: ConfidenceRegion) -> list[Document]:
    encoding, center = region.best.problem.encoding, region.best.problem.center
    descriptions = []
    for point in region.unresolved_choices:
        indices = encoding.variable_indices[encoding.is_choice & (point > center)]
        choices = encoding.decode_columns(point[None], [encoding.box.names[index] for index in indices])
        descriptions.append(extract_point(pd.DataFrame(choices), 0))
    return descriptions


def _describe_outputs(residuals: Residuals, region: ConfidenceRegion) -> dict[str, list[str]]:
    names, is_successful = [output.name for output in residuals.match.outputs], region.history.is_successful
    changes = np.bincount(residuals.output_indices, np.ptp(residuals.values[is_successful], axis=0))
    return {
        "unexplained": [names[index] for index in region.noise_model.unexplained],
        "poorly_fitted": [names[index] for index in region.noise_model.poorly_fitted],
        "constant": list(compress(names, (changes == 0) & (is_successful.sum() > 1))),
    }
