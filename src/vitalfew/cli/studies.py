"""The commands that run a study or exchange its calls."""

import gc
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from vitalfew.cli.output import print_result
from vitalfew.cli.parser import TABLE_FORMAT_KEYS
from vitalfew.report.terminal import format_findings
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError, format_count
from vitalfew.utils.progress import log_message
from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.execution import find_cached_run, record_cached_run


def screen_study(arguments: Namespace) -> None:
    _run_flow(arguments, "screen")


def optimize_study(arguments: Namespace) -> None:
    _run_flow(arguments, "optimize")


def _run_flow(arguments: Namespace, flow: str) -> None:
    config = RunConfig(arguments.study, arguments.store, flow, retry_failed=arguments.retry_failed)
    if cached_run := find_cached_run(config):
        run = record_cached_run(config, cached_run)
    else:
        from vitalfew import flows
        from vitalfew.flows.server import prestart_server

        # Prefect's log still reaches its server. On the console, `main` reports each error once.
        os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
        os.environ.setdefault("PREFECT_INTERNAL_LOGGING_LEVEL", "CRITICAL")
        prestart_server()
        with _pause_garbage_collection():
            from vitalfew.workflow.validation import validate_config

            validate_config(config)
            flow_function = getattr(flows, flow)
        run = flow_function(config.study_file.path, config.store.directory, arguments.retry_failed)
    summary = run.summary()
    print_result(arguments, summary, format_findings(summary))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Disable collection during imports, whose millions of permanent objects take a second to scan."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _load_blackbox_config(arguments: Namespace) -> RunConfig:
    config = RunConfig(arguments.study, arguments.store)
    if not config.blackbox:
        raise InputError("This study reads a table, so it has no calls to make.")
    return config


def _get_next_command(study: Study) -> str:
    return "optimize" if study.total else "run"


def write_pending_points(arguments: Namespace) -> None:
    from vitalfew.evaluation.external import export_pending_points, format_csv, write_sheet
    from vitalfew.provenance.snapshot import record_export
    from vitalfew.workflow.pending import find_pending_points

    evaluator, points = find_pending_points(
        _load_blackbox_config(arguments), screening_only=arguments.screening
    )
    sheet = export_pending_points(evaluator, points)
    if sheet.empty:
        command = "run" if arguments.screening else _get_next_command(evaluator.reader.study)
        log_message(f"No call is pending. `vitalfew {command}` gives the result.")
    if arguments.to and not sheet.empty:
        write_sheet(sheet, arguments.to)
        record_export(evaluator.store, arguments.to)
        log_message(
            f"Wrote {format_count(len(sheet), 'point')} to {arguments.to}. "
            "Fill in the results, then `vitalfew submit` it."
        )
    if arguments.json or not arguments.to:
        print_result(arguments, sheet.dropna(axis=1).to_dict("records"), format_csv(sheet).rstrip("\n"))


def submit_table(arguments: Namespace) -> None:
    from vitalfew.evaluation.sheets import get_bookkeeping_headers
    from vitalfew.evaluation.submission import submit_results
    from vitalfew.workflow.context import StageContext

    format_options = {key: getattr(arguments, key) for key in TABLE_FORMAT_KEYS}
    evaluator = StageContext.from_config(_load_blackbox_config(arguments)).evaluator
    summary = submit_results(evaluator, arguments.table, replace=arguments.replace, **format_options)
    text = f"Saved {format_count(summary.saved_count, 'result')}, {summary.failed_count:,} of them failed."
    if summary.moved_count:
        text += f" At the settings that were really used: {summary.moved_count:,}."
    if summary.unsolicited_count:
        text += f" Never asked for: {summary.unsolicited_count:,}."
    if summary.unchanged_count:
        text += f" Already stored: {summary.unchanged_count:,}."
    if summary.empty_count:
        _, failed_header = get_bookkeeping_headers(evaluator.reader.study)
        text += f" Still empty: {format_count(summary.empty_count, 'row')};"
        text += f" to mark one as failed, write in its '{failed_header}' cell."
    print_result(
        arguments,
        summary.to_document(),
        f"{text} `vitalfew {_get_next_command(evaluator.reader.study)}` goes on from here.",
    )


def serve_studies(arguments: Namespace) -> None:
    from vitalfew.flows.serving import serve_schedule

    options = {
        key: getattr(arguments, key) for key in ("cron", "interval", "timezone", "store", "limit", "port")
    }
    with suppress(KeyboardInterrupt):
        serve_schedule(arguments.target, announce=partial(print_result, arguments), **options)
