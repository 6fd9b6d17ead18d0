"""The commands that print shell completion and the study file's JSON schema."""

import json
from argparse import Namespace, _SubParsersAction
from pathlib import Path

from vitalfew.cli.parser import ALL_COMMANDS, build_parser


def print_completion_script(arguments: Namespace) -> None:
    import shtab

    parser = build_parser(ALL_COMMANDS)
    (commands,) = (action for action in parser._actions if isinstance(action, _SubParsersAction))
    for command in commands.choices.values():
        for action in command._actions:
            if action.type is Path or action.dest in ("study", "points"):
                action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
    script = shtab.complete(parser, arguments.shell)
    print(json.dumps({"script": script}) if arguments.json else script)


def print_study_schema(arguments: Namespace) -> None:
    from vitalfew.study.json_schema import build_study_schema

    print(json.dumps(build_study_schema(), indent=2))
