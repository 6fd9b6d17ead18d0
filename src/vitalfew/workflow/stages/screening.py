"""The screening chain: the stages from preprocessed rows to the selection, for runs and for `assess`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from vitalfew.data.dataset import Dataset
from vitalfew.data.scores import Scores
from vitalfew.selection.confirmation import (
    Evidence,
    compute_held_out_evidence,
    compute_paired_evidence,
    select_base_rows,
)
from vitalfew.selection.factor_fixing import Proposal, propose_frozen_set
from vitalfew.selection.models import fit_models
from vitalfew.selection.sequential_test import PairedSample, SequentialTest
from vitalfew.selection.validation import compute_error_ratios, compute_variability_curves
from vitalfew.selection.verdict import Selection, build_selection
from vitalfew.sensitivity.registry import AUTO
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.workflow.context import StageContext
from vitalfew.workflow.results import (
    ConfirmationResult,
    ProposalResult,
    SurrogateResult,
    TableResult,
    ValidationResult,
)
from vitalfew.workflow.screening_plan import ScreeningPlan
from vitalfew.workflow.versions import get_versions


def fit_surrogates(context: StageContext) -> SurrogateResult:
    """Fit the default surrogate to each output that has enough rows."""
    return SurrogateResult(fit_models(context.prepared, specs=context.study.outputs))


def compute_scores(context: StageContext) -> Scores:
    """Compute the sensitivity indices. An optimizer's evaluations always get the default technique."""
    study = context.study
    technique_name, reason, options = study.technique, None, study.options
    if context.has_design:
        plan = ScreeningPlan(study, context.space)
        technique_name, reason = plan.technique.name, plan.technique_reason
    elif study.blackbox:
        technique_name, options = AUTO, {}
    scorer = Scorer(context.prepared, technique_name, options, std=study.std, reason=reason)
    return scorer.score([model.output_group for model in context.models])


def validate_surrogates(context: StageContext) -> ValidationResult:
    """Compute each variable's ratio of the held-out errors without it and with it."""
    return ValidationResult.from_error_ratios(compute_error_ratios(context.prepared, context.models))


def compute_variability(context: StageContext) -> TableResult:
    """Compute each output's index of variability as variables are added in the order of their scores."""
    return TableResult(compute_variability_curves(context.models, context.scores.scores))


def propose_fixed_variables(context: StageContext) -> ProposalResult:
    """Choose the variables to fix and, for a design of experiments, the rows whose pairs will test them."""
    proposal = _build_proposal(context)
    pair_rows, replicate_rows = _select_pair_rows(context, proposal) if context.has_design else ([], [])
    table = pd.DataFrame(
        {"variable": list(proposal.frozen), "value": list(map(str, proposal.frozen.values()))}
    )
    # Only a stored proposal can outlive its version, and hashing the source code is slow.
    code_hash = get_versions()["code"] if context.environment.store else ""
    return ProposalResult(table, proposal, code_hash, pair_rows, replicate_rows)


def _build_proposal(context: StageContext, tested_proposal: Proposal | None = None) -> Proposal:
    study, rows = context.study, None
    if study.optimize:
        rows = pd.DataFrame(context.build_dataset(context.evaluations.table).columns)
    return propose_frozen_set(
        context.prepared,
        context.models,
        study.selection,
        study,
        rows,
        tested_proposal,
        pair_count=_count_confirmation_evaluations(context) if context.has_design else None,
        scores=context.default_scores,
    )


def _count_confirmation_evaluations(context: StageContext) -> int:
    """Return confirmation's share of the budget, plus what adaptive screening left unused."""
    spare_count = context.evaluations.spare_count or 0
    return ScreeningPlan(context.study, context.space).confirmation_size + spare_count


def _select_pair_rows(context: StageContext, proposal: Proposal) -> tuple[list[int], list[int]]:
    """Return the rows to repeat with the fixed values, and the rows to replicate."""
    evaluations, dataset = context.evaluations, context.prepared
    values = dataset.values[:, np.isin(dataset.outputs, proposal.outputs)]
    # The design's order makes a changed output or a larger budget request the same pairs.
    order = np.sort(dataset.row_indices[~np.isnan(values).any(axis=1)])
    if evaluations.layout:
        order = np.random.default_rng(0).permutation(order)
    representatives = np.array(evaluations.representative_rows or [], int)
    order = pd.unique(np.r_[representatives[np.isin(representatives, order)], order])
    # Base points come last: the variables were chosen for their small effect there, which biases a test.
    is_base = np.isin(order, np.array([perturbation[0] for perturbation in dataset.perturbations]))
    candidates = evaluations.table.index[order[np.argsort(is_base, kind="stable")]]
    budget = _count_confirmation_evaluations(context)
    return select_base_rows(
        proposal, context.space, candidates, budget, is_deterministic=bool(evaluations.spare_count)
    )


def cross_validate_proposal(context: StageContext) -> ConfirmationResult:
    """Test the proposal on held-out rows, where no paired evaluation can be made."""
    evidence = _cross_validate(context, context.proposal.proposal)
    rows = [(name, test.sample_size, test.loss, test.standard_error) for name, test in evidence.items()]
    table = pd.DataFrame(rows, columns=["output", "rows", "loss", "standard_error"])
    return ConfirmationResult(table, evidence=evidence)


def _cross_validate(context: StageContext, proposal: Proposal) -> dict[str, Evidence]:
    return compute_held_out_evidence(proposal, context.models, context.study.selection.tolerance)


def build_paired_test(context: StageContext) -> SequentialTest:
    """Return the sequential test of the stored proposal, in its initial state."""
    result = context.proposal
    return SequentialTest(
        context.space,
        result.proposal,
        context.study.selection.tolerance,
        result.pair_rows,
        result.replicate_rows,
        partial(_compute_paired_evidence, context),
    )


def _compute_paired_evidence(
    context: StageContext, proposal: Proposal, dataset: Dataset, test: PairedSample
) -> dict[str, Evidence]:
    """Compare the paired evaluations in `dataset` with the rows that they repeat."""
    base_rows = context.evaluations.table.loc[test.base_rows]
    before = pd.DataFrame(context.build_dataset(base_rows).columns, base_rows.index)
    after = pd.DataFrame(dataset[test.evaluation_ids].columns).reindex(columns=before.columns)
    before, after = (table.assign(**context.transform_outputs(table)) for table in (before, after))
    tolerance = context.study.selection.tolerance
    return compute_paired_evidence(
        proposal,
        context.models,
        before,
        after,
        test.pair_count,
        tolerance,
        test.analysis_count,
        test.planned_pair_count,
    )


def select_variables(context: StageContext) -> Selection:
    """Accept or reject the proposal by its test."""
    proposal, confirmation = context.proposal.proposal, context.confirmation
    evidence: dict[str, Evidence] = {}
    tested_names: list[str] = []
    if context.proposal.pair_rows:
        paired_test = build_paired_test(context)
        if confirmation.test_state:
            paired_test.state = confirmation.test_state
            proposal = proposal.get_fallback(confirmation.test_state.fallback_count)
        test = paired_test.get_paired_sample(len(confirmation.table) - len(context.proposal.replicate_rows))
        evidence = _compute_paired_evidence(
            context, proposal, context.build_dataset(confirmation.table), test
        )
        tested_names = list(proposal.frozen)
    if confirmation.evidence is not None:
        evidence = confirmation.evidence
    elif not evidence:
        evidence = _cross_validate(context, context.proposal.proposal)
    if context.has_design and context.proposal.code_hash != get_versions()["code"]:
        # Another version's proposal keeps its evaluations, but only what this version accepts is fixed.
        proposal = _build_proposal(context, proposal)
        evidence = _cross_validate(context, proposal) | evidence
    selection = build_selection(proposal, evidence, context.prepared.space, context.study.selection.tolerance)
    return replace(selection, tested=tested_names)
