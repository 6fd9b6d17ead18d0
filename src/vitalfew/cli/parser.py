"""The commands and their arguments."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

TABLE_FORMAT_KEYS = ("sheet", "header", "delimiter", "decimal", "encoding")
ALL_COMMANDS = "every command"


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        import vitalfew

        print(f"vitalfew {vitalfew.__version__}")
        parser.exit()


def parse_count(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(f"{number} is negative")
    return number


# argparse reports an "invalid count value".
parse_count.__name__ = "count"


def build_parser(selected_command: str) -> argparse.ArgumentParser:
    """Return the parser. Arguments that need a slow import are added only for `selected_command`."""
    parser = argparse.ArgumentParser(
        "vitalfew",
        description="Find the vital few variables of a design space, before optimizing it.",
        epilog="To begin: vitalfew init wing && vitalfew run wing/study.toml",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_study_commands(commands, selected_command)
    _add_serve_command(commands)
    _add_audit_commands(commands)
    _add_editor_commands(commands)
    return parser


def _add_command(
    commands: argparse._SubParsersAction,
    name: str,
    handler: str,
    description: str,
    *positional_names: str,
    store_location: str | None = "in this directory",
) -> argparse.ArgumentParser:
    """Add a command that runs `handler`, a "module:function" of this package that is imported on use."""
    parser = commands.add_parser(
        name, help=description, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.set_defaults(handler=handler)
    for argument in positional_names:
        parser.add_argument(argument, metavar=argument.upper(), **_POSITIONAL_ARGUMENTS[argument])
    if store_location:
        store_help = f"the store (default: .vitalfew {store_location})"
        parser.add_argument("--store", metavar="DIR", type=Path, help=store_help)
    _add_flag(parser, "--json", "print the result as JSON")
    return parser


def _add_flag(parser: argparse.ArgumentParser, name: str, description: str) -> None:
    parser.add_argument(name, action="store_true", help=description)


def _add_study_commands(commands: argparse._SubParsersAction, selected_command: str) -> None:
    add_study_command = partial(_add_command, commands, store_location="beside the study")
    add_storeless_command = partial(_add_command, commands, store_location=None)

    parser = add_storeless_command("init", "examples:copy_example", "Copy a bundled example, ready to run")
    parser.add_argument("example", metavar="EXAMPLE", nargs="?", default="wing", help="default: wing")
    parser.add_argument("directory", metavar="DIR", nargs="?", type=Path, help="default: the example's name")
    _add_flag(parser, "--list", "list the examples")

    description = "Validate a study, make one call, and show what the study will cost"
    add_study_command("check", "check:check_study", description, "study")
    for name, handler, description in (
        ("run", "studies:screen_study", "Screen a study, resuming and reusing by itself"),
        ("optimize", "studies:optimize_study", "Screen, then optimize"),
    ):
        parser = add_study_command(name, handler, description, "study")
        _add_flag(parser, "--retry-failed", "make the failed calls again")

    description = "Score a table of past runs, storing nothing"
    parser = add_storeless_command("score", "tables:score_table", description, "table")
    if selected_command in ("score", ALL_COMMANDS):
        _add_score_arguments(parser)

    description = "Write out the points that a study is waiting for"
    parser = add_study_command("pending", "studies:write_pending_points", description, "study")
    parser.add_argument(
        "--to", metavar="FILE", type=Path, help="a new .csv or .parquet file (default: standard output)"
    )
    _add_flag(parser, "--screening", "only the points that `run` needs, in a study with [optimize]")

    description = "Take back results of calls made elsewhere"
    parser = add_study_command("submit", "studies:submit_table", description, "study", "table")
    _add_flag(parser, "--replace", "take results that differ from those already stored")
    if selected_command in ("submit", ALL_COMMANDS):
        _add_table_arguments(parser, TABLE_FORMAT_KEYS)

    parser = _add_command(commands, "export", "audit:export_run", "Print a run's reduced problem", "run")
    parser.add_argument("--as", dest="format", choices=("study", "json", "salib"), help="default: study")

    description = "Predict outputs by a run's surrogates, making no call"
    parser = _add_command(commands, "predict", "predict:predict_outputs", description, "run", "points")
    parser.add_argument("--to", metavar="FILE", type=Path, help="a new .csv or .parquet file")
    if selected_command in ("predict", ALL_COMMANDS):
        _add_table_arguments(parser, TABLE_FORMAT_KEYS)


def _add_serve_command(commands: argparse._SubParsersAction) -> None:
    description = "Screen new and changed studies on a schedule"
    parser = _add_command(
        commands, "serve", "studies:serve_studies", description, store_location="beside the study"
    )
    parser.add_argument("target", metavar="STUDY_OR_DIR", type=Path)
    schedule = parser.add_mutually_exclusive_group(required=True)
    schedule.add_argument("--cron", metavar="EXPR", help="such as '0 2 * * *'")
    schedule.add_argument("--interval", metavar="SECONDS", type=float)
    parser.add_argument("--timezone", help="of --cron (default: UTC)")
    parser.add_argument(
        "--limit", metavar="N", type=parse_count, help="screen N studies at once, and never more"
    )
    parser.add_argument(
        "--port", type=parse_count, help="of the local server (default: 4200, or any if that is taken)"
    )


def _add_audit_commands(commands: argparse._SubParsersAction) -> None:
    add_command = partial(_add_command, commands)

    parser = add_command("runs", "audit:list_runs", "List the runs in a store")
    parser.add_argument("--name", "--study", help="only this study")
    parser.add_argument(
        "--status", choices=("completed", "failed", "interrupted", "running", "waiting", "damaged")
    )
    parser.add_argument("--verdict", choices=("reduce", "keep_all", "inconclusive"))
    parser.add_argument("--since", metavar="DATE", help="such as 2027-01-31, in UTC")
    parser.add_argument("--last", metavar="N", type=parse_count, help="only the last N")

    add_command("show", "audit:show_run", "Show a run's verdict, settings, versions and lineage", "run")
    add_command("diff", "audit:show_diff", "Show what changed between two runs", "before", "after")

    description = "Check a run's hashes, and recompute its stages from the stored calls"
    parser = add_command("verify", "audit:show_verification", description, "run")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="default: %(default)s")
    parser.add_argument(
        "--repeat", metavar="N", type=parse_count, default=0, help="also make N of its calls again"
    )

    parser = add_command("report", "audit:locate_report", "Print the path of a run's HTML report", "run")
    parser.add_argument("--to", metavar="FILE", type=Path, help="copy it here")
    _add_flag(parser, "--open", "open it in a browser")

    description = "Show a run's failed calls, their logs and where they cluster"
    parser = add_command("failures", "audit:show_failures", description, "run")
    parser.add_argument("--call", metavar="N", type=parse_count, help="show this call's point and log")

    parser = add_command("clean", "audit:remove_unused_data", "Remove what no kept run refers to")
    parser.add_argument(
        "--keep-last", metavar="N", type=parse_count, help="remove each study's runs but its last N"
    )
    parser.add_argument("--remove", metavar="RUN", action="append", default=[], help="remove this run")
    _add_flag(parser, "--calls", "also remove the calls of black boxes that no kept run used")
    _add_flag(parser, "--dry-run", "only list what would be removed")


def _add_editor_commands(commands: argparse._SubParsersAction) -> None:
    add_command = partial(_add_command, commands, store_location=None)
    description = "Print a script that completes these commands in a shell"
    parser = add_command("completion", "editors:print_completion_script", description)
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "tcsh"))
    add_command("schema", "editors:print_study_schema", "Print the study file's JSON schema, for editors")


_RUN_HELP = "a run's id, a unique start or end of it, or 'latest'"
_POSITIONAL_ARGUMENTS: dict[str, dict[str, Any]] = {
    "study": {"help": "a study file, or a directory with a study.toml"},
    "table": {"type": Path, "help": "CSV, text, a workbook or Parquet"},
    "run": {"nargs": "?", "default": "latest", "help": f"{_RUN_HELP} (the default)"},
    "points": {"help": "a table, or values such as a=1,b=2 with the other variables at nominal"},
    "before": {"help": _RUN_HELP},
    "after": {"help": _RUN_HELP},
}
TABLE_LIST_KEYS = ("outputs", "inputs", "ignore", "categorical")


def _add_table_arguments(parser: argparse.ArgumentParser, keys: Sequence[str]) -> None:
    from vitalfew.tables.spec import TableSpec

    for key in keys:
        list_options: dict[str, Any] = (
            {"action": "extend", "nargs": "+", "metavar": "A,B"} if key in TABLE_LIST_KEYS else {}
        )
        text = TableSpec.model_fields[key].description
        parser.add_argument(
            f"--{key.replace('_', '-')}",
            help=text,
            type=parse_count if key == "header" else str,
            **list_options,
        )


def _add_score_arguments(parser: argparse.ArgumentParser) -> None:
    _add_table_arguments(
        parser, (*TABLE_LIST_KEYS, "failed_when", "outputs_path", "parameters", *TABLE_FORMAT_KEYS)
    )
    parser.add_argument(
        "--group", metavar="NAME=A,B", action="append", default=[], help="score these inputs as one"
    )
    parser.add_argument(
        "--technique", default="auto", help="auto (the default), classic, or one of those below"
    )
    parser.add_argument(
        "--option", metavar="KEY=VALUE", action="append", default=[], help="an option of the technique"
    )
    parser.add_argument("--seed", type=parse_count, help="default: 100")
    parser.add_argument("--no-std", dest="std", action="store_false", help="skip the standard deviations")
    if {"-h", "--help"} & set(sys.argv):
        from vitalfew.sensitivity.technique_table import format_technique_table

        parser.epilog = format_technique_table()
