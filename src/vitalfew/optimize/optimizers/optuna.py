"""Optuna's tree-structured Parzen estimator, which suits integers and choices."""

from functools import partial
from itertools import compress

from vitalfew.optimize.coroutine import CoroutineStrategy, Phase
from vitalfew.optimize.optuna_adapter import create_seeded_study, import_optuna, report_trial, suggest_point
from vitalfew.problem.box import BoxTransform


def minimize_phase(phase: Phase) -> None:
    objective, start = phase.objective, phase.get_best_point()
    logging = import_optuna().logging
    box = BoxTransform(objective.space, list(compress(objective.box.names, phase.is_free)))
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.ERROR)
    try:
        points = objective.box.to_points(objective.x)
        study = create_seeded_study(box, points, objective.goal_values, phase.seed)
        # A repeated point costs no evaluation, so in a small space this count ends the search.
        for _ in range(2 * objective.remaining_budget):
            trial, point = study.ask(), start.copy()
            point[phase.is_free] = box.point_to_unit(suggest_point(box, trial))
            study.tell(trial, report_trial(trial, objective.evaluate(point)[0]))
    finally:
        logging.set_verbosity(verbosity)


strategy = partial(CoroutineStrategy, minimize_phase)
