"""Scoring a file of past runs through the command, a study or a DataFrame, with one function."""

import json
from dataclasses import dataclass

import pytest

import vitalfew
from vitalfew import InputError
from vitalfew.tables.names import find_columns

parametrize_interface = pytest.mark.parametrize("interface", ["command", "study", "frame"])


@dataclass
class TableScores:
    # Of the one output, for the inputs that were scored.
    scores: dict
    rows: int
    failed: int
    messages: str
    frozen: list


def score_table(study, interface, text, output):
    path = study.write("runs.csv", text if isinstance(text, str) else text.to_csv(index=False))
    if interface == "command":
        status, out, err = study.run_command("score", path, "--outputs", output, "--json")
        if status:
            raise InputError(err + out)
        document = json.loads(out)
        (scores,) = document["scores"].values()
        valid_scores = {name: score for name, score in scores.items() if score is not None}
        messages = " ".join(document["read"] + document["warnings"])
        return TableScores(
            valid_scores, document["rows"], document["failed"], messages, list(document["frozen"])
        )
    if interface == "study":
        study.write("study.toml", f'[table]\npath = "runs.csv"\noutputs = ["{output}"]\n')
        run = study.run()
        return _convert_result(run.result, run.selection)
    table = vitalfew.read_table(path)
    (name,) = find_columns([output], table.columns, legend=table.attrs["legend"])
    return assess_table(table.drop(columns=name), table[name])


def assess_table(x, y):
    assessment = vitalfew.assess(x, y)
    return _convert_result(assessment.result, assessment.selection)


def _convert_result(result, selection):
    scores = result.scores.iloc[:, 0].dropna().to_dict()
    return TableScores(scores, result.rows, result.failed, " ".join(result.warnings), list(selection.frozen))


def approx_shares(**variances):
    """Return the approximate scores that these total `variances` imply."""
    return pytest.approx(
        {name: variance / sum(variances.values()) for name, variance in variances.items()}, abs=0.06
    )
