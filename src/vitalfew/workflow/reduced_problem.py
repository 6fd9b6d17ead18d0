"""A recorded run's reduced problem, whose evaluations are cached in the run's store."""

import os
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from secrets import token_hex
from typing import Any

import psutil

from vitalfew.data.dataset import Dataset, Points
from vitalfew.evaluation.evaluator import Evaluator
from vitalfew.optimize.reduced import ReducedProblem
from vitalfew.problem.objectives import Goal
from vitalfew.provenance.fingerprint import describe_changes_since
from vitalfew.simulators.blackbox import Blackbox
from vitalfew.study.file import StudyFile
from vitalfew.study.schema import Study
from vitalfew.utils.errors import InputError
from vitalfew.workflow.run import Run, open_run


def build_reduced_problem(
    run: Run, minimize: str | None, maximize: str | None, constraints: Sequence[str] | None
) -> ReducedProblem:
    """Return the problem of `Run.reduced_problem`, whose parameters these are."""
    context, output_names = run.context, list(run.result_document["scores"])
    goal = _build_goal(context.study, output_names, minimize, maximize, constraints)
    for expression in goal.expressions if goal else ():
        expression.check_names([*output_names, *context.space.names])
    table = context.collect_evaluations() if context.study.blackbox else run.table("evaluations")
    return ReducedProblem(
        context.space,
        run.result_document["frozen"],
        goal,
        table,
        context.build_dataset(table),
        _CachedSimulator(run),
        context.study.seed,
        run.variable_order,
    )


def _build_goal(
    study: Study,
    output_names: list[str],
    minimize: str | None,
    maximize: str | None,
    constraints: Sequence[str] | None,
) -> Goal | None:
    """Return the requested goal. It defaults to that of `study`, or else to minimizing the only output."""
    if minimize and maximize:
        raise InputError(f"Give minimize or maximize, not both: got {minimize!r} and {maximize!r}.")
    if constraints is None:
        constraints = study.optimize.constraints if study.optimize else ()
    constraint_texts = [constraints] if isinstance(constraints, str) else constraints
    objective = minimize or maximize
    if not objective and study.goal:
        return replace(
            study.goal, constraints=Goal.from_texts(None, None, constraint_texts, study.inputs).constraints
        )
    if not objective and len(output_names) == 1:
        objective = output_names[0]
    if not objective:
        return None
    expression = f"`{objective}`" if objective in output_names else objective
    if maximize:
        return Goal.from_texts(None, expression, constraint_texts, study.inputs)
    return Goal.from_texts(expression, None, constraint_texts, study.inputs)


class _CachedSimulator:
    """Evaluates points through the store. Each concurrent thread or process gets its own evaluator."""

    def __init__(self, run: Run, session: tuple[int, str] | None = None) -> None:
        """`session` is the id of the process that created the problem, with which it ends, and a token."""
        self._run = run
        self._session = session if session and psutil.pid_exists(session[0]) else (os.getpid(), token_hex(8))
        # By process: a fork cannot use its parent's workers.
        self._idle_evaluators: defaultdict[int, list[Evaluator]] = defaultdict(list)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_simulator, (self._run.id, self._run.store.directory, self._session)

    def call(self, point: Points) -> Dataset:
        idle = self._idle_evaluators[os.getpid()]
        try:
            evaluator = idle.pop()
        except IndexError:
            evaluator = self._open_evaluator()
        try:
            return self._run.context.build_dataset(evaluator.evaluate_concurrently(point))
        finally:
            idle.append(evaluator)

    def _open_evaluator(self) -> Evaluator:
        run, context = self._run, self._run.context
        if not context.study.blackbox:
            raise InputError(
                "A table has no black box to call. Its reduced problem gives names, bounds and rows."
            )
        blackbox = Blackbox(StudyFile(run.study_file, context.study))
        fingerprint = context.environment.fingerprint
        if changes := describe_changes_since(fingerprint, blackbox, run.store):
            raise InputError(f"The black box has changed since run {run.id}: {changes}. Screen it again.")
        evaluator = Evaluator(
            context.study, context.space, run.store, fingerprint, blackbox, session_id=self._session[1]
        )
        weakref.finalize(self, evaluator.close)
        evaluator.validate_cached_results()
        return evaluator

    def close(self) -> None:
        for evaluator in self._idle_evaluators[os.getpid()]:
            evaluator.close()


@cache
def _reopen_simulator(run: str, store: Path, session: tuple[int, str] | None = None) -> _CachedSimulator:
    """Return one simulator per session, although a process pool unpickles the problem for each task."""
    return _CachedSimulator(open_run(run, store), session)
