"""The stage runner, and the stored form of the stages' results."""

import numpy as np
import pandas as pd
import pytest

import vitalfew
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.graph import build_screening_stages, build_stages
from vitalfew.workflow.runner import run_cached_stage, run_stages, select_required_stages

# By stage, the property of `StageContext` that returns its typed result.
RESULT_PROPERTIES = {
    "design": "design",
    "evaluations": "evaluations",
    "variability": "variability",
    "proposal": "proposal",
    "confirmation": "confirmation",
    "prospects": "identifiability",
    "optimization": "optimization",
    "front": "front",
    "fit": "fit",
    "best": "best",
}


def test_run_stages_leaves_its_context_unchanged(study):
    initial = StageContext.from_config(RunConfig(study.path))
    final = run_stages(initial, build_stages(initial.study)[:1], run_cached_stage)
    assert list(initial.stages) == []
    assert list(final.stages) == ["design"]


@pytest.mark.parametrize(
    ("target", "completed", "expected"),
    [
        ("validation", [], ["surrogate", "validation"]),
        ("selection", ["surrogate"], ["proposal", "confirmation", "selection"]),
        ("scores", ["scores"], []),
    ],
)
def test_required_stages_exclude_completed_and_unrelated_ones(target, completed, expected):
    stages = select_required_stages(build_screening_stages(), target, completed)
    assert [stage.name for stage in stages] == expected


@pytest.mark.parametrize(
    ("flow", "goal"),
    [
        ("optimize", "minimize = 'y'\nbudget = 6"),
        ("optimize", "minimize = ['y', 'z']\ntotal = 14"),
        ("optimize", "match = { y = 1, z = 0.3 }\ntotal = 14"),
        ("screen", "match = { y = 1, z = 0.3 }"),
    ],
)
def test_typed_results_reproduce_stored_notes(study, flow, goal):
    study.write_model("return {'y': 2 * x1 + x2, 'z': 1 - x1}")
    context = study.write_study(rest=f"[optimize]\n{goal}").run(flow).context
    for name in context.stages.keys() & RESULT_PROPERTIES.keys():
        document = getattr(context, RESULT_PROPERTIES[name]).to_document()
        assert list(document.items()) == list(context.read_artifact(name)[1].items()), name


def test_assess_agrees_with_run_on_same_table(study):
    table = pd.DataFrame(np.random.default_rng(0).random((40, 3)), columns=["a", "b", "c"])
    table["y"] = 2 * table.a + table.b**2
    study.write("runs.csv", table.to_csv(index=False))
    study.write("study.toml", "[table]\npath = 'runs.csv'\noutputs = ['y']")
    run, assessment = study.run(), vitalfew.assess(table.drop(columns="y"), table.y)
    assert assessment.selection.frozen == run.selection.frozen
    assert assessment.selection.headline == run.selection.headline
    pd.testing.assert_frame_equal(assessment.error_ratio, run.error_ratio, check_index_type=False)
    pd.testing.assert_frame_equal(assessment.variability, run.table("variability"))
