"""The checks of a study that need no evaluation, made before any is spent."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from vitalfew.optimize.interface import get_optimizer_factory
from vitalfew.problem.box import get_design_variable_names
from vitalfew.problem.expressions import Expression
from vitalfew.problem.space import Space
from vitalfew.selection.factor_fixing import resolve_variable_names
from vitalfew.sensitivity.registry import CLASSIC, select_technique
from vitalfew.simulators.templates import Template
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError, format_list
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.screening_plan import ScreeningPlan

PROBE_COUNT = 17


def validate_config(config: RunConfig) -> None:
    """Raise `InputError` for any mistake in the study of `config` that shows without an evaluation."""
    study = config.study
    if study.optimize:
        get_optimizer_factory(study.optimize.optimizer)
        study.optimize.build_goal(study.inputs)  # Rejects arithmetic on strings.
    if not config.blackbox:
        _check_table_technique(study)
        return
    space, simulator = Space.from_declarations(study.inputs), config.blackbox.simulator
    ScreeningPlan(study, space)
    probe_points = _sample_probe_points(space)
    _check_selection(study, space)
    _check_formats(space, probe_points, simulator.get_templates())
    _check_expressions(study, has_undeclared_outputs=simulator.has_undeclared_outputs)
    if study.primary_outputs:
        study.check_output_names(list(study.outputs))


def _check_table_technique(study: Study) -> None:
    # What "classic" stands for depends on the table's size.
    if study.technique != CLASSIC:
        technique, _ = select_technique(study.technique, 1, 1, is_black_box=False)
        technique.options.from_mapping(study.options, f"[options] of {technique.name}")


def _check_selection(study: Study, space: Space) -> None:
    kept_names = resolve_variable_names(space, study.selection.keep, "keep")
    frozen_names = resolve_variable_names(space, study.selection.freeze, "freeze")
    if overlap := kept_names & frozen_names:
        raise InputError(f"selection: {format_list(sorted(overlap))} cannot be both kept and frozen.")
    if frozen_names >= set(space.varying.names):
        raise InputError("selection.freeze names every variable, which leaves nothing to screen.")
    if study.optimize and not get_design_variable_names(space):
        raise InputError("There is nothing to optimize: every variable is a condition or a constant.")


def _check_expressions(study: Study, *, has_undeclared_outputs: bool) -> None:
    """Check `blackbox.failed_when` and the expressions of derived outputs."""
    assert study.blackbox
    failure_condition = study.blackbox.failed_when
    for text in filter(None, [failure_condition, *(output.expression for output in study.outputs.values())]):
        study.inputs.expand_expression(Expression(text))  # Rejects arithmetic on strings.
    # The names of undeclared outputs are known only from an evaluation.
    if has_undeclared_outputs:
        return
    defined_names = [*study.inputs.simulator_names.values(), *study.primary_outputs]
    for name, output in study.outputs.items():
        if output.expression:
            Expression(output.expression).check_names(defined_names)
            defined_names.append(name)
    if failure_condition:
        Expression(failure_condition).check_names(defined_names)


def _sample_probe_points(space: Space) -> pd.DataFrame:
    """Return a few points as the simulator would get them. An empty region or undefined input raises."""
    # Each variable gets its own order, or the difference of two would seem constant.
    levels = np.tile(np.linspace(0.013, 0.987, PROBE_COUNT)[:, None], len(space.varying))
    points = space.unit_to_points(np.random.default_rng(0).permuted(levels, axis=0))
    points = points.assign(
        **{name: region.pool[name][:PROBE_COUNT] for region in space.regions for name in region.names}
    )
    space.add_derived_inputs(pd.DataFrame([space.nominal]))
    return space.add_derived_inputs(space.reset_inactive(points))


def _check_formats(space: Space, probe_points: pd.DataFrame, templates: Sequence[Template]) -> None:
    """Check that each format in `templates` has enough digits to distinguish `probe_points`."""
    if not templates:
        return
    simulator_names = space.declarations.simulator_names
    points = probe_points.rename(columns=simulator_names).to_dict("records")
    log_scale_names = {simulator_names[variable.name] for variable in space if variable.spec.log}
    for template in templates:
        template.check_formats(points, log_scale_names)
