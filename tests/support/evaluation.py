"""Calls of a test's black box at given points, without a screening."""

from contextlib import closing

import pandas as pd

from vitalfew.workflow.config import RunConfig
from vitalfew.workflow.context import StageContext


def evaluate_points(study, **columns):
    with closing(StageContext.from_config(RunConfig(study.path))) as context:
        return context.evaluator.evaluate(pd.DataFrame(columns), exact=True)
