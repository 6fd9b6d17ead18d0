"""Sentences and choices shared by the terminal, the HTML report and Prefect's UI."""

from typing import Any

from vitalfew.utils.errors import format_count, format_list
from vitalfew.utils.formatting import format_named_values, format_value

MAX_SHOWN_OUTPUTS = 12
MAX_SHOWN_ALTERNATIVES = 3
_CHANGE_LABELS = {"now_kept": "now kept:", "no_longer_kept": "no longer kept:"}
_CONVERGENCE_OUTLOOKS = {
    "likely": "More calls are likely to help.",
    "slightly": "More calls would help only slightly.",
    "unlikely": "More calls are unlikely to help near this design.",
}


def select_shown_outputs(findings: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """Return the scores to display, by output. Among many outputs, a vector has only its aggregate."""
    scores, aggregates = findings["scores"], findings["aggregate"]
    if len(scores) > MAX_SHOWN_OUTPUTS:
        scores = {
            name: output_scores
            for name, output_scores in scores.items()
            if name.rpartition("[")[0] not in aggregates
        }
    return dict(list((aggregates | scores).items())[:MAX_SHOWN_OUTPUTS])


def describe_selection_change(change: dict[str, Any]) -> str:
    parts = [f"{label} {format_list(change[key])}" for key, label in _CHANGE_LABELS.items() if change[key]]
    details = "; ".join(parts) or "the verdict differs"
    return f"The selection has changed since run {change['since']} ({change['verdict_was']}): {details}."


def describe_call_counts(calls: dict[str, int]) -> str:
    total = format_count(calls["new"] + calls["reused"], "call")
    earlier = f", and {format_count(calls['earlier'], 'earlier run')}" if calls.get("earlier") else ""
    checks = f"; also {format_count(calls['checks'], 'check call')}" if calls.get("checks") else ""
    counts = f"{calls['new']:,} new, {calls['reused']:,} reused, {calls['failed']:,} failed"
    return f"{total}: {counts}{earlier}{checks}"


def format_score_heading(findings: dict[str, Any]) -> str:
    """Return what the scores are. Runs of older versions did not store the name of their index."""
    return f"{findings.get('index_name', 'sensitivity index')}, normalized"


def sort_by_score(scores: dict[str, float | None]) -> list[str]:
    """Return the names by descending score, with the unscored last."""
    return sorted(scores, key=lambda name: 1 if scores[name] is None else -(scores[name] or 0))


def format_fingerprint_part(value: Any) -> str:
    """Return `value` as text, with a SHA-256 hash abbreviated."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return text[:16] if len(text) == 64 and text.isalnum() else text[:200]


def describe_planned_calls(stored: int, earlier: int, new: int, confirming: int, about: str = "") -> str:
    """Return the numbers of calls that a stage will reuse and make."""
    from_files = f", {earlier:,} earlier" if earlier else ""
    confirmation_text = f", and then up to {confirming} to confirm" if confirming else ""
    return f"Calls: {stored:,} reused{from_files}, {about}{new:,} new{confirmation_text}."


def describe_best_design(best: dict[str, Any]) -> list[str]:
    """Return sentences on the active constraints and bounds, and on whether more calls would help."""
    sentences = []
    if binding := best.get("binding"):
        shadow_prices = (
            f"{active['constraint']} ({format_value(active['gain'], digits=3)})" for active in binding
        )
        sentences.append(f"Active constraints, with their shadow prices: {format_list(shadow_prices, 6)}.")
    if bounds := best.get("bounds"):
        sentences.append(
            f"At a bound: {format_list((f'{name} ({end})' for name, end in bounds.items()), 12)}."
        )
    if best.get("unspent"):
        sentences.append(
            f"The search ended with {format_count(best['unspent'], 'call')} unspent, having converged."
        )
    elif "more_calls" in best:
        sentences.append(_CONVERGENCE_OUTLOOKS[best["more_calls"]])
    return sentences


def build_fit_headline(fit: dict[str, Any], *, is_feasible: bool) -> str:
    """Return the summary of a calibration. Any cause that invalidates the fit comes first."""
    sentences = []
    if constant_outputs := format_list(fit["constant"], 6):
        sentences.append(
            f"No variable changes {constant_outputs}: every call gave the same values. "
            "Check that the model uses its inputs."
        )
    if poorly_fitted := [name for name in fit["poorly_fitted"] if name not in fit["constant"]]:
        sentences.append(f"No fit was found that explains {format_list(poorly_fitted, 6)}.")
    if not is_feasible:
        sentences.append("No design met the constraints.")
    prefix = "The nearest fit" if sentences else "Best fit"
    sentences.append(f"{prefix}: {_format_rmse(fit['rmse'])}.")
    if fit["unexplained"]:
        sentences.append(f"The misfit of {format_list(fit['unexplained'], 6)} is larger than noise explains.")
    return " ".join(sentences)


def _format_rmse(rmse: dict[str, float]) -> str:
    return "an RMS error of " + format_list((f"{error:.3g} in {name}" for name, error in rmse.items()), 6)


def _describe_alternatives(fit: dict[str, Any]) -> list[str]:
    alternatives = fit.get("alternatives", [])
    sentences = [
        f"Another fit is as good, with {_format_rmse(other['rmse'])}: "
        f"{format_named_values(other['point'], {}, 20)}."
        for other in alternatives[:MAX_SHOWN_ALTERNATIVES]
    ]
    if alternatives:
        sentences[-1] += f" The intervals hold all {len(alternatives) + 1} fits."
    if unresolved := format_list(format_named_values(choice, {}, 6) for choice in fit.get("unresolved", [])):
        sentences.append(
            f"The calls neither fit nor rule out {unresolved}, so the intervals are the whole ranges."
        )
    return sentences


def describe_identifiability(fit: dict[str, Any], *, fitted: bool) -> list[str]:
    """Return which variables the measurements determine, after a fit or, unless `fitted`, as predicted."""
    if fit.get("poorly_fitted"):
        return [
            "The fit explains little of the measurements, so it determines nothing, and the intervals are "
            "the whole ranges. A better fit may need more calls, other ranges or another model."
        ]
    verb, names = "determine" if fitted else "should determine", format_list(fit["determined"], 20)
    sentences = [f"To within half of the range, the measurements {verb} {names or 'no variable'}."]
    if (
        fitted
        and fit["low"]
        and (outputs_without_noise := [name for name in fit["rmse"] if name not in fit["noise"]])
    ):
        sentences = [
            "The fit leaves too few measurements to estimate the noise of "
            f"{format_list(outputs_without_noise)}, so the intervals are the whole ranges. "
            "State it with optimize.noise."
        ]
    sentences += _describe_alternatives(fit)
    sentences += [
        f"The measurements cannot separate {format_list(group, 20)}." for group in fit["inseparable"]
    ]
    if fixable := format_list(fit["fixable"], 20):
        sentences.append(f"These do less than the noise, and may as well be fixed: {fixable}.")
    if fit.get("unexplained"):
        sentences.append(
            "The model may lack something, a range may be too narrow, or the search may have ended early. "
            "No variable counts as determined. The intervals are widened for the misfit, but hold only if "
            "the model is right."
        )
    return sentences


def format_interval(fit: dict[str, Any], name: str) -> str:
    return f"{fit['low'][name]:.5g} to {fit['high'][name]:.5g}" if name in fit["low"] else ""


def describe_front_trends(roles: dict[str, dict[str, Any]]) -> list[str]:
    def select_names(role: str) -> list[str]:
        return [name for name, trend in roles.items() if trend["role"] == role]

    constant_values = [f"{name} = {format_value(roles[name]['typical'])}" for name in select_names("same")]
    groups = {
        "These move a design along the front": select_names("moves"),
        "These are about the same all along it": constant_values,
        "These differ in no pattern, so they matter little or need more calls": select_names("unsettled"),
    }
    return [f"{prefix}: {format_list(names, 20)}." for prefix, names in groups.items() if names]
