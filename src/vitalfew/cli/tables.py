"""`vitalfew score`."""

import json
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitalfew.api.assessment import Assessment
from vitalfew.cli.arguments import parse_assignments, split_at_commas
from vitalfew.cli.output import print_result
from vitalfew.cli.parser import TABLE_LIST_KEYS
from vitalfew.data.scores import Scores
from vitalfew.report.findings import build_findings
from vitalfew.report.terminal import format_findings
from vitalfew.sensitivity.preprocess import preprocess_dataset
from vitalfew.sensitivity.scoring import Scorer
from vitalfew.study.schema import SelectionSpec
from vitalfew.tables.load import load_table
from vitalfew.tables.space import infer_space
from vitalfew.tables.spec import TableSpec
from vitalfew.utils.config import DEFAULT_SEED


def score_table(arguments: Namespace) -> None:
    table_options = {
        key: value
        for key, value in vars(arguments).items()
        if key in TableSpec.model_fields and value is not None
    }
    table_options |= {
        key: split_at_commas(table_options[key]) for key in TABLE_LIST_KEYS if key in table_options
    }
    groups = {
        name: split_at_commas([members])
        for name, members in parse_assignments(arguments.group, "--group").items()
    }
    technique_options = {
        key: _parse_option_value(value)
        for key, value in parse_assignments(arguments.option, "--option").items()
    }
    table = load_table(
        TableSpec.from_mapping(table_options | {"path": str(arguments.table), "groups": groups}, "score"),
        Path(),
    )
    space, notes = infer_space(table.inputs, table.declared_specs), table.notes
    seed = DEFAULT_SEED if arguments.seed is None else arguments.seed
    dataset = preprocess_dataset(
        space, table.inputs, table.outputs, seed=seed, is_observational=True, warnings=table.warnings
    )
    del table
    scorer = Scorer(dataset, arguments.technique, technique_options, std=arguments.std)
    # The verdict needs the default surrogate, which would make a quick technique slow.
    if scorer.technique.is_default:
        assessment = Assessment(scorer, SelectionSpec())
        result: Scores = assessment.result
        findings = build_findings(result, assessment.error_ratio, assessment.selection, technique_options)
    else:
        result = scorer.score()
        findings = build_findings(result, None, None, technique_options)
    findings |= {"read": notes, "failed": result.failed}
    print_result(arguments, findings, format_findings(findings))


def _parse_option_value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
