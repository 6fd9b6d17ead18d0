"""The stage graph: each stage's dependencies, function and cache settings, in the order of execution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vitalfew.study.schema import Study
from vitalfew.workflow import cache_keys
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import StageResult
from vitalfew.workflow.stages import screening

SCORING_KEYS = ("technique", "options", "std")
SEARCH_KEYS = ("optimize.budget", "optimize.total", "optimize.optimizer")
GOAL_KEYS = ("selection", "optimize")
# By stage, the study keys that affect it only through its settings or its dependencies, if at all. Its cache
# key covers all other study keys.
IGNORED_KEYS = {
    "evaluations": SCORING_KEYS + GOAL_KEYS,
    "prepared": SCORING_KEYS + GOAL_KEYS,
    "surrogate": SCORING_KEYS + GOAL_KEYS,
    "scores": GOAL_KEYS,
    "validation": SCORING_KEYS + GOAL_KEYS,
    "variability": GOAL_KEYS,
    "proposal": SCORING_KEYS + SEARCH_KEYS,
    "confirmation": SCORING_KEYS + GOAL_KEYS,
    "selection": SCORING_KEYS + SEARCH_KEYS,
    "report": SEARCH_KEYS,
}
# The stages that produce `StageContext.models` and the rows that they are fitted to.
MODEL_STAGES = ("evaluations", "prepared", "surrogate")

type SettingsGetter = Callable[[StageContext], Any]


@dataclass(frozen=True)
class Stage:
    """One node of the graph.

    Attributes
    ----------
    name : str
        Names its artifact, its manifest record and its Prefect task.
    dependencies : tuple of str
        The stages whose results it reads. Their order is part of its cache key.
    compute : callable
        Returns the typed result, or HTML if `is_html`.
    get_settings : callable
        Returns the JSON data that identifies the request in any version, beyond what `dependencies` cover.
    chooses_points : bool
        Whether its cache key omits the versions, so that an upgrade never costs an evaluation.
    runs_simulator : bool
        Whether its table consists of evaluations.
    keeps_result : bool
        Whether later stages get the computed object. By default they decode the artifact, so that a computed
        result and a cached one have the same types.
    is_html : bool
        Whether its artifact is a part of the HTML report.
    """

    name: str
    dependencies: tuple[str, ...]
    compute: Callable[[StageContext], StageResult | str]
    get_settings: SettingsGetter = lambda context: None
    chooses_points: bool = False
    runs_simulator: bool = False
    keeps_result: bool = False
    is_html: bool = False

    @property
    def ignored_keys(self) -> tuple[str, ...]:
        return IGNORED_KEYS.get(self.name, ())


def _select_study_keys(*keys: str) -> SettingsGetter:
    return lambda context: context.study.to_dict(*keys)


def build_screening_stages(paired_confirmation: Stage | None = None) -> list[Stage]:
    """Return the stages from the preprocessed rows to the selection, for runs and for `assess`.

    The proposal is tested by `paired_confirmation` if that is given, and otherwise by cross-validation.
    """
    get_settings = cache_keys.get_preprocessing_settings
    cross_validation = Stage(
        "confirmation",
        (*MODEL_STAGES, "proposal"),
        screening.cross_validate_proposal,
        _select_study_keys("selection"),
    )
    return [
        Stage("surrogate", ("prepared",), screening.fit_surrogates, get_settings, keeps_result=True),
        Stage("scores", ("prepared", "surrogate"), screening.compute_scores, cache_keys.get_scoring_settings),
        Stage("validation", ("prepared", "surrogate"), screening.validate_surrogates, get_settings),
        Stage(
            "variability", ("prepared", "surrogate", "scores"), screening.compute_variability, get_settings
        ),
        Stage(
            "proposal",
            MODEL_STAGES,
            screening.propose_fixed_variables,
            cache_keys.get_proposal_settings,
            chooses_points=paired_confirmation is not None,
        ),
        paired_confirmation or cross_validation,
        Stage(
            "selection",
            (*MODEL_STAGES, "proposal", "confirmation"),
            screening.select_variables,
            _select_study_keys("selection", "variables"),
        ),
    ]


def build_stages(study: Study, flow: str = "screen") -> list[Stage]:
    """Return the stages of `study` in the order of execution. `flow` is "screen" or "optimize"."""
    # Deferred, so that `assess` does not import the optimizers, the evaluator or the report's figures.
    from vitalfew.workflow.stages import (
        identifiability,
        optimization,
        optimization_results,
        preprocessing,
        sampling,
        screening_report,
    )

    optimizes_first = flow == "optimize" and bool(study.total)
    has_design = bool(study.blackbox) and not optimizes_first
    paired_confirmation = None
    if optimizes_first:
        stages = [
            Stage(
                "optimization",
                (),
                optimization.run_optimizer,
                cache_keys.get_total_budget_settings,
                chooses_points=True,
                runs_simulator=True,
            ),
            Stage("evaluations", ("optimization",), optimization.convert_to_screening_rows),
        ]
    elif has_design:
        stages = [
            Stage("design", (), sampling.draw_design, cache_keys.get_design_settings, chooses_points=True),
            Stage(
                "evaluations",
                ("design",),
                sampling.evaluate_design,
                cache_keys.get_evaluation_settings,
                runs_simulator=True,
            ),
        ]
        paired_confirmation = Stage(
            "confirmation",
            ("proposal",),
            sampling.evaluate_pairs,
            cache_keys.get_source_settings,
            runs_simulator=True,
        )
    else:
        stages = [Stage("evaluations", (), preprocessing.load_table_rows, cache_keys.get_source_settings)]
    stages += [
        Stage(
            "prepared", ("evaluations",), preprocessing.preprocess_rows, cache_keys.get_preprocessing_settings
        ),
        *build_screening_stages(paired_confirmation),
        Stage(
            "report",
            (*MODEL_STAGES, "scores", "validation", "variability", "confirmation", "selection"),
            screening_report.render_screening_report,
            _select_study_keys("variables", "outputs", "require"),
            is_html=True,
        ),
    ]

    get_settings = _select_study_keys("optimize", "variables", "selection", "outputs")
    if flow == "screen":
        if study.optimize and study.optimize.match:
            stages.append(
                Stage("prospects", MODEL_STAGES, identifiability.predict_identifiability, get_settings)
            )
        return stages
    dependencies: tuple[str, ...] = (*MODEL_STAGES, "confirmation", "selection")
    if has_design:
        stages.append(
            Stage(
                "optimization",
                dependencies,
                optimization.run_optimizer,
                _select_study_keys("optimize"),
                chooses_points=True,
                runs_simulator=True,
            )
        )
    dependencies += ("optimization",)
    assert study.goal
    if analysis_stage := optimization_results.GOAL_PRESENTATIONS[study.goal.kind].analysis_stage:
        stages.append(Stage(analysis_stage, dependencies, optimization_results.analyze_goal, get_settings))
        dependencies += (analysis_stage,)
    return [
        *stages,
        Stage("best", dependencies, optimization_results.find_best_design, get_settings),
        Stage(
            "progress",
            (*dependencies, "best"),
            optimization_results.render_optimization_report,
            get_settings,
            is_html=True,
        ),
    ]
