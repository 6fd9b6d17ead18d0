"""Each trade-off as a study for vitalfew, and as a function on the unit cube for the peers."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.simulators import held_out
from benchmarks.simulators import physics as simulators
from benchmarks.simulators.cases import ROOT, Case


@dataclass(frozen=True)
class MultiObjectiveCase:
    name: str
    dimension: int
    budget: int
    minimize: tuple[str, ...]
    maximize: tuple[str, ...] = ()
    simulator: Callable[[np.ndarray], dict[str, Any]] | None = None

    @property
    def goal(self) -> str:
        return f"[optimize]\nminimize = {list(self.minimize)}\nmaximize = {list(self.maximize)}\n"

    def write_study(self, directory: Path, seed: int) -> Path:
        outputs = "".join(f"{name} = {{}}\n" for name in (*self.minimize, *self.maximize))
        case = Case(self.simulator, self.dimension, ())
        return case.study(directory, seed, "", f"{outputs}{self.goal}total = {self.budget}")

    def simulate_point(self, unit: np.ndarray) -> dict[str, Any]:
        return self.simulator(unit)

    def compute_costs(self, outputs: dict[str, Any]) -> np.ndarray:
        return np.array(
            [*(outputs[name] for name in self.minimize), *(-outputs[name] for name in self.maximize)]
        )

    def compute_margin(self, outputs: dict[str, Any]) -> float | None:
        """Return the margin of the constraint, or None if there is none."""
        return None


class Boom(MultiObjectiveCase):
    """The example, which needs CalculiX. The peers' choices and whole numbers are rounded."""

    def write_study(self, directory: Path, seed: int) -> Path:
        shutil.copytree(ROOT / "configs/boom", directory, dirs_exist_ok=True)
        text = (directory / "study.toml").read_text().partition("[optimize]")[0]
        goal = f'{self.goal}constraints = ["freq >= 25"]\ntotal = {self.budget}\n'
        (directory / "study.toml").write_text(f"seed = {seed}\n{text}{goal}")
        return directory / "study.toml"

    @cached_property
    def _context(self) -> Any:
        from vitalfew.workflow.config import RunConfig
        from vitalfew.workflow.context import StageContext

        return StageContext.from_config(
            RunConfig(shutil.copytree(ROOT / "configs/boom", tempfile.mkdtemp(), dirs_exist_ok=True))
        )

    def simulate_point(self, unit: np.ndarray) -> dict[str, Any]:
        # Through the distributions, so that each choice has an equal share of its coordinate.
        space = self._context.space
        point = space.unit_to_points(np.r_[unit.clip(1e-9, 1 - 1e-9), 0.5][None])
        return self._context.evaluator.evaluate(space.reset_inactive(point)).iloc[0].to_dict()

    def compute_margin(self, outputs: dict[str, Any]) -> float:
        return outputs["freq"] / 25 - 1


SUITES = {
    "development": [
        MultiObjectiveCase("frame", 36, 100, ("cost", "sway"), (), simulators.frame),
        MultiObjectiveCase("airfoil", 21, 80, ("drag",), ("lift",), simulators.airfoil),
        Boom("boom", 12, 60, ("mass", "deflection")),
    ],
    "held-out": [
        MultiObjectiveCase("bracket", 32, 90, ("cost", "deflection"), (), held_out.plate),
        MultiObjectiveCase("grid", 30, 80, ("cost", "losses"), (), simulators.grid),
        MultiObjectiveCase("airfoil-3", 21, 80, ("drag",), ("lift", "moment"), simulators.airfoil),
    ],
}
