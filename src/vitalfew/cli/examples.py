"""`vitalfew init`."""

import shlex
from argparse import Namespace
from pathlib import Path

import vitalfew.configs
from vitalfew.cli.output import print_result
from vitalfew.report.terminal import format_table
from vitalfew.utils.errors import InputError, format_list, format_unknown_name


def copy_example(arguments: Namespace) -> None:
    studies = sorted(Path(vitalfew.configs.__file__).parent.glob("*/study.toml"))
    examples = {study.parent.name: study for study in studies}
    if arguments.list:
        descriptions = {
            name: study.read_text("utf-8").partition("\n")[0].lstrip("# ") for name, study in examples.items()
        }
        return print_result(arguments, descriptions, format_table(["example", ""], descriptions.items()))
    if arguments.example not in examples:
        raise InputError(format_unknown_name("example", arguments.example, examples))
    directory = arguments.directory or Path(arguments.example)
    originals = filter(Path.is_file, examples[arguments.example].parent.iterdir())
    files = {directory / original.name: original.read_bytes() for original in originals}
    if modified_paths := [
        path for path, content in files.items() if path.exists() and path.read_bytes() != content
    ]:
        raise InputError(f"That would overwrite {format_list(modified_paths)}. Name another directory.")
    directory.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    study = str(directory / "study.toml")
    text = f"Copied {arguments.example} to {directory}. Next: vitalfew run {shlex.quote(study)}"
    return print_result(arguments, {"example": arguments.example, "study": study}, text)
