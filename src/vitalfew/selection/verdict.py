"""The verdict: a proposal, confirmed or rejected by its test."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pandas as pd

from vitalfew.problem.space import Space
from vitalfew.selection.confirmation import FAILURE_METHOD, OUTLIER_METHOD, PAIRED_METHOD, Evidence
from vitalfew.selection.factor_fixing import UNDECIDED, LossByOutput, Proposal
from vitalfew.utils.errors import format_count, format_list
from vitalfew.utils.formatting import format_percent, format_upper_bound
from vitalfew.utils.records import StoredRecord

Verdict = Literal["reduce", "keep_all", "inconclusive"]


@dataclass(frozen=True, eq=False, repr=False)
class Selection(StoredRecord):
    """Which variables to keep and which to freeze: the `selection` of an assessment or of a run.

    Attributes
    ----------
    verdict : {"reduce", "keep_all", "inconclusive"}
    headline : str
        The verdict in plain words.
    keep : list of str
    frozen : dict
        The value at which each frozen variable is held.
    decisions : DataFrame
        Columns: variable, decision (kept, frozen or undecided), value, unit, reason.
    tolerance : float
        The share of an output's variance that freezing may lose.
    loss, evidence : dict
        For each relevant output: the surrogate's joint loss, with at least the test's bound, and that test.
    warnings : list of str
    tested : list of str
        The variables that paired calls held at their frozen values.

    Examples
    --------
    >>> design = vitalfew.sample({"a": (0, 1), "b": (0, 1), "c": (0, 1)}, budget=20)
    >>> selection = vitalfew.assess(design, design.points @ [2, 1, 0]).selection
    >>> selection.verdict, selection.keep, list(selection.frozen)
    ('reduce', ['a', 'b'], ['c'])
    """

    verdict: Verdict
    headline: str
    keep: list[str]
    frozen: dict[str, float | str | bool]
    decisions: pd.DataFrame
    tolerance: float
    loss: dict[str, dict[str, float]]
    evidence: dict[str, dict[str, Any]]
    warnings: list[str]
    tested: list[str] = field(default_factory=list)

    SCHEMA: ClassVar = {
        "verdict": "verdict",
        "headline": "headline",
        "keep": "keep",
        "frozen": "frozen",
        "tolerance": "tolerance",
        "loss": "loss",
        "evidence": "evidence",
        "warnings": "warnings",
        "tested": "tested",
    }

    def __repr__(self) -> str:
        return self.headline

    def to_table(self) -> tuple[pd.DataFrame, dict[str, Any]]:
        return self.decisions, self.to_document()

    @classmethod
    def from_table(cls, table: pd.DataFrame, metadata: dict[str, Any]) -> Selection:
        return cls.from_document(metadata, decisions=table)


def build_selection(
    proposal: Proposal, evidence: dict[str, Evidence], space: Space, tolerance: float
) -> Selection:
    """Return the verdict on `proposal`, given the `evidence` of its test for each output."""
    frozen, decisions = dict(proposal.frozen), dict(proposal.decisions)
    reasons = list(proposal.inconclusive_reasons)
    rejections = [
        _describe_rejection(name, result) for name, result in evidence.items() if result.is_rejected
    ]
    if rejections and (proposed := [name for name in frozen if name not in proposal.forced]):
        reasons.append(
            f"the surrogate would freeze {format_list(proposed, 4)}, but {format_list(rejections, 3)}"
        )
        for name in proposed:
            decisions[name] = UNDECIDED, "its test contradicted the surrogate"
        frozen = {name: frozen[name] for name in proposal.forced}
    keep = [name for name in space.names if name not in frozen]
    frozen_count = len(frozen.keys() & set(space.varying.names))
    losses = {
        name: loss | {"high": max(loss["high"], evidence[name].upper_bound)}
        for name, loss in proposal.loss.items()
    }

    verdict: Verdict
    warnings, tolerance_text = [], format_percent(tolerance)
    if reasons:
        verdict, headline = "inconclusive", f"Inconclusive: {'; '.join(reasons)}. "
        if frozen_count:
            headline += f"Only the {frozen_count} that the study demands are frozen."
        else:
            headline += "Nothing is frozen."
    elif not frozen_count:
        verdict = "keep_all"
        headline = f"Keep all {format_count(len(keep), 'variable')}: none is shown to be safe to freeze"
        headline += f" within the tolerance of {tolerance_text}."
    else:
        verdict, variables = "reduce", format_count(len(space.varying), "variable")
        headline = f"Reduce: keep {len(keep)} of {variables} and freeze {frozen_count}. "
        worst = _find_worst_output(losses)
        if rejections or proposal.loss[_find_worst_output(proposal.loss)]["high"] > tolerance:
            share = f"{format_percent(losses[worst]['mean'])} of the variance of {worst}"
            details = "; ".join([f"the surrogate expects a loss of {share}", *rejections])
            warnings.append(f"The study demands freezing that may pass the tolerance of {tolerance_text}.")
            headline += f"That is as the study demands, and not shown to be safe: {details}."
        else:
            headline += _describe_measurement(worst, evidence[worst], losses[worst]["high"])
    undecided = [name for name in keep if decisions[name][0] == UNDECIDED]
    if undecided and not reasons:
        headline += f" More data might also allow freezing {format_list(undecided, 5)}."

    rows = []
    for variable in space:
        status, reason = decisions[variable.name]
        rows.append((variable.name, status, str(frozen.get(variable.name, "")), variable.spec.unit, reason))
    table = pd.DataFrame(rows, columns=["variable", "decision", "value", "unit", "reason"])
    documents = {name: result.to_document() for name, result in evidence.items()}
    return Selection(verdict, headline, keep, frozen, table, tolerance, losses, documents, warnings)


def _find_worst_output(losses: LossByOutput) -> str:
    return max(losses, key=lambda name: losses[name]["high"])


def _describe_rejection(output: str, evidence: Evidence) -> str:
    if evidence.method == FAILURE_METHOD:
        return f"calls at the frozen values gave no {output}"
    if evidence.method == OUTLIER_METHOD:
        return f"an outlying value of {output} vanished when they were frozen"
    text = f"{evidence.method} measured a loss of {format_percent(evidence.loss)} of the variance of {output}"
    if evidence.upper_bound < 1.1 * evidence.loss:
        return text
    return f"{text}, which may be up to {format_percent(evidence.upper_bound)}"


def _describe_measurement(output: str, evidence: Evidence, bound: float) -> str:
    subject = "Cross-validation"
    if evidence.method == PAIRED_METHOD:
        subject = f"The {format_count(evidence.sample_size, 'paired call')}"
    text = f"{subject} measured a loss of {format_percent(evidence.loss)} of the variance of {output}"
    return f"{text}." if bound < 1e-4 else f"{text} ({format_upper_bound(bound)}, with 95% confidence)."
