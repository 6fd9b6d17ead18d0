"""The commands that inspect and clean past runs."""

import shutil
from argparse import Namespace
from datetime import datetime
from typing import Any

from vitalfew.cli.output import print_result
from vitalfew.report.sentences import format_fingerprint_part
from vitalfew.report.terminal import format_findings, format_table, wrap_paragraph
from vitalfew.store.runs import Manifest, find_run, list_run_entries
from vitalfew.store.store import DEFAULT_DIRECTORY, Store
from vitalfew.utils.errors import InputError, format_count, format_list
from vitalfew.utils.formatting import format_value
from vitalfew.utils.progress import format_duration
from vitalfew.workflow.run import Run, open_run

MAX_SHOWN_FAILURES = 3
CALL_COUNT_KEYS = ("new", "reused", "failed")


def _open_selected_run(arguments: Namespace, key: str = "run") -> Run:
    return open_run(getattr(arguments, key), arguments.store or DEFAULT_DIRECTORY)


def list_runs(arguments: Namespace) -> None:
    try:
        since = datetime.fromisoformat(arguments.since).isoformat() if arguments.since else ""
    except ValueError:
        raise InputError(f"--since takes a date such as 2027-01-31, not '{arguments.since}'.") from None
    filters = {key: value for key in ("name", "status", "verdict") if (value := getattr(arguments, key))}
    entries = list_run_entries(Store(arguments.store or DEFAULT_DIRECTORY))
    entries = [entry for entry in entries if filters.items() <= entry.items() and entry["started"] >= since]
    entries = entries[-arguments.last :] if arguments.last else entries
    header = ["run", "study", "flow", "status", "verdict", "kept", *CALL_COUNT_KEYS]
    print_result(
        arguments,
        entries,
        format_table(header, map(_build_run_row, entries), range(5, 9)) if entries else "No runs.",
    )


def _build_run_row(entry: dict[str, Any]) -> list[Any]:
    cells = [entry[key] or "" for key in ("run", "name", "flow", "status", "verdict", "kept")]
    return cells + [entry["calls"][key] if entry["calls"] else "" for key in CALL_COUNT_KEYS]


def show_run(arguments: Namespace) -> None:
    run = _open_selected_run(arguments)
    manifest = run.manifest
    keys = ("flow", "study_file", "started", "ended", "study", "identity", "versions", "git", "stages")
    summary = run.summary() | {key: manifest.get(key) for key in keys}
    if "result" in manifest:
        overview = format_findings(summary)
    else:
        overview = f"Run {run.id} of {manifest['name']}: {manifest['status']}. {manifest.get('error', '')}"
    stages = []
    for name, stage in manifest["stages"].items():
        elapsed_time = "cached" if stage["cached"] else format_duration(stage["seconds"])
        stages.append((name, elapsed_time, stage["sha256"][:12], ", ".join(stage["needs"])))
    settings = format_table(["setting", ""], _describe_manifest(manifest).items())
    lineage = format_table(["stage", "time", "artifact", "made from"], stages)
    print_result(arguments, summary, "\n\n".join([overview.rstrip(), settings, lineage]))


def _describe_manifest(manifest: Manifest) -> dict[str, str]:
    git, commit = manifest["git"], "none"
    if git:
        commit = f"{git['commit']} (with changes)" if git["modified"] else git["commit"]
    study = {
        key: value for key, value in manifest["study"].items() if key not in ("name", "variables", "outputs")
    }
    return {
        "study file": manifest["study_file"],
        "git commit": commit,
        "started": manifest["started"][:19].replace("T", " ") + " UTC",
        **{key: _format_settings(value) for key, value in study.items() if value},
        "versions": ", ".join(f"{name} {version}" for name, version in manifest["versions"].items()),
        "identity": manifest["identity"]["id"],
        **{name: format_fingerprint_part(value) for name, value in manifest["identity"]["parts"].items()},
    }


def _format_settings(value: Any) -> str:
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(f"{key} = {item}" for key, item in value.items() if item)


def show_diff(arguments: Namespace) -> None:
    from vitalfew.audit.diff import compare_runs

    diff = compare_runs(_open_selected_run(arguments, "before"), _open_selected_run(arguments, "after"))
    before, after = diff["verdict"]
    verdict = (
        f"The verdict is {after} in both."
        if before == after
        else f"The verdict went from {before} to {after}."
    )
    for key, label in (("now_kept", "Now kept"), ("no_longer_kept", "No longer kept")):
        if diff[key]:
            verdict += f" {label}: {format_list(diff[key], 20)}."
    artifacts = f"Artifacts that differ: {format_list(diff['stages'], 16) or 'none'}."
    blocks = [
        wrap_paragraph(verdict),
        _format_changes(diff),
        wrap_paragraph(artifacts),
        _format_moved_scores(diff["moved"]),
    ]
    print_result(arguments, diff, "\n\n".join(blocks))


def _format_changes(diff: dict[str, Any]) -> str:
    rows = [
        (
            kind,
            change["what"],
            format_fingerprint_part(change["before"]),
            format_fingerprint_part(change["after"]),
        )
        for kind in ("settings", "identity", "versions", "git")
        for change in diff[kind]
    ]
    return (
        format_table(["changed", "", *diff["runs"]], rows)
        if rows
        else "Settings, black box and versions are the same."
    )


def _format_moved_scores(moved: list[dict[str, Any]]) -> str:
    if not moved:
        return "No score moved beyond its uncertainty."
    numbers = ("before", "after", "std")
    rows = [
        (score["output"], score["variable"], *(f"{score[key]:.3f}" for key in numbers)) for score in moved
    ]
    return "Scores that moved beyond their uncertainty:\n" + format_table(
        ["output", "variable", *numbers], rows
    )


def show_verification(arguments: Namespace) -> int:
    from vitalfew.audit.verify import verify_run

    verification = verify_run(_open_selected_run(arguments), arguments.tolerance, arguments.repeat)
    lines = [f"Run {verification.run} {'does not verify' if verification.problems else 'verifies'}."]
    lines += [f"  {problem}" for problem in verification.problems]
    lines += [f"Checked: {'; '.join(verification.checked)}.", *verification.notes]
    print_result(arguments, verification.to_document() | {"ok": not verification.problems}, "\n".join(lines))
    return 1 if verification.problems else 0


def locate_report(arguments: Namespace) -> None:
    run = _open_selected_run(arguments)
    if run.result_document and not run.report.exists():
        from vitalfew.report.page import write_page

        write_page(run.store, run.manifest)
    path = shutil.copyfile(run.report, arguments.to).absolute() if arguments.to else run.report
    print_result(arguments, {"run": run.id, "report": str(path)}, str(path))
    if arguments.open:
        import webbrowser

        webbrowser.open(path.as_uri())


def show_failures(arguments: Namespace) -> None:
    from vitalfew.audit.failures import list_failures

    store = Store(arguments.store or DEFAULT_DIRECTORY)
    report = list_failures(open_run(find_run(store, arguments.run, any_status=True), store.directory))
    if is_single_call := arguments.call is not None:
        numbers = [failure["call"] for failure in report["failures"]]
        if arguments.call not in numbers:
            raise InputError(f"Call {arguments.call} is not among the failures: {format_list(numbers)}.")
        report["failures"] = [report["failures"][numbers.index(arguments.call)]]
    print_result(arguments, report, _format_failures(report, is_detailed=is_single_call))


def _format_failures(report: dict[str, Any], *, is_detailed: bool) -> str:
    summary_line = (
        f"{report['failed']:,} of {format_count(report['calls'], 'call')} failed in run {report['run']}."
    )
    if not report["failed"]:
        return summary_line
    clusters = report["clusters"]
    location_text = (
        f"They cluster where {format_list(clusters)}."
        if clusters
        else "No variable clearly determines which calls fail."
    )
    errors = [(count, error[:160]) for error, count in report["errors"].items()]
    blocks = [
        wrap_paragraph(f"{summary_line} {location_text}"),
        format_table(["calls", "error"], errors[:10], [0]),
    ]
    blocks += [
        _format_failed_call(call, is_detailed=is_detailed) for call in report["failures"][:MAX_SHOWN_FAILURES]
    ]
    if hidden_numbers := [failure["call"] for failure in report["failures"][MAX_SHOWN_FAILURES:]]:
        blocks.append(f"--call N shows any of the others: {format_list(hidden_numbers, 20)}.")
    return "\n\n".join(blocks)


def _format_failed_call(call: dict[str, Any], *, is_detailed: bool) -> str:
    values = [f"{name} = {format_value(value)}" for name, value in call["point"].items()]
    log = [f"  | {line}" for line in (call["stdout"] + call["stderr"]).splitlines() if line.strip()]
    summary_line = f"Call {call['call']} ({call['status']}, attempt {call['attempt']}): {call['error']}"
    point = wrap_paragraph(f"At {format_list(values, len(values) if is_detailed else 12)}.")
    return "\n".join([summary_line, point, *(log if is_detailed else log[-6:])])


def export_run(arguments: Namespace) -> None:
    from vitalfew.audit.export import EXPORT_FORMATS

    format_run = EXPORT_FORMATS[arguments.format or ("json" if arguments.json else "study")]
    print(format_run(_open_selected_run(arguments)).rstrip("\n"))


def remove_unused_data(arguments: Namespace) -> None:
    from vitalfew.audit.clean import clean_store

    removed = clean_store(
        Store(arguments.store or DEFAULT_DIRECTORY),
        run_ids=arguments.remove,
        keep_last=arguments.keep_last,
        remove_journals=arguments.calls,
        dry_run=arguments.dry_run,
    )
    calls = f"the calls of {removed['black_boxes']} unused black boxes" if arguments.calls else "no calls"
    removed_text = format_list(
        [format_count(len(removed["runs"]), "run"), format_count(removed["artifacts"], "artifact"), calls]
    )
    verb = "Would remove" if arguments.dry_run else "Removed"
    print_result(arguments, removed, f"{verb} {removed_text}: {removed['bytes'] / 1e6:,.1f} MB.")
