"""The widening of score intervals for a loss that paired evaluations measured and the surrogate missed."""

from dataclasses import replace

from vitalfew.data.scores import Scores
from vitalfew.problem.space import Space
from vitalfew.selection.confirmation import OUTLIER_METHOD, Evidence
from vitalfew.selection.verdict import Selection


def widen_intervals_for_evidence(scores: Scores, selection: Selection, space: Space) -> Scores:
    """Return `scores` with intervals that allow any tested variable to cause all of a rejected set's loss."""
    results = {name: Evidence.from_document(document) for name, document in selection.evidence.items()}
    rejections = {name: evidence for name, evidence in results.items() if evidence.is_rejected}
    if not (rejections and selection.tested):
        return scores
    low, high, warnings = scores.low.copy(), scores.high.copy(), list(scores.warnings)
    tested = set(selection.tested)
    groups = [group for group, members in space.varying.group_members.items() if tested.intersection(members)]
    for name, evidence in rejections.items():
        # An outlier on the flank of a peak may represent as much variance as all the other rows.
        loss = 1.0 if evidence.method == OUTLIER_METHOD else evidence.upper_bound
        share = loss / (1 + loss)
        if share > high.loc[groups, name].sum() and high[name].notna().any():
            low[name] *= 1 - share
            high.loc[groups, name] = high.loc[groups, name].clip(lower=share)
            warnings.append(
                f"{name}: Paired calls changed it more than predicted, and the intervals allow for it."
            )
    std = scores.std + (high - low - (scores.high - scores.low)) / 4
    return replace(scores, low=low, high=high, std=std, warnings=warnings)
