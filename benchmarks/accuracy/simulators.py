"""The real simulators of the benchmark, as functions on the unit cube."""

import re
import subprocess
import tomllib
from importlib.resources import files

import numpy as np

from vitalfew.configs.compressor.model import simulate
from vitalfew.problem.space import Space

EXAMPLES = files("vitalfew.configs")
NACA_2412 = np.array(
    [
        *(0.177, 0.183, 0.226, 0.190, 0.201, 0.200, 0.201, 0.209),
        *(-0.170, -0.121, -0.120, -0.066, -0.128, -0.052, -0.091, -0.070),
    ]
)


def simulate_airfoil(unit: np.ndarray, half_width: float = 0.08) -> dict[str, np.ndarray]:
    """NeuralFoil around NACA 2412: 16 shape weights, both edges, alpha, Re and n_crit."""
    import neuralfoil

    weights = NACA_2412 + half_width * (2 * unit[:, :16] - 1)
    shape = {
        "upper_weights": weights[:, :8].T,
        "lower_weights": weights[:, 8:].T,
        "leading_edge_weight": -0.1 + 0.3 * unit[:, 16],
        "TE_thickness": 0.005 * unit[:, 17],
    }
    return neuralfoil.get_aero_from_kulfan_parameters(
        shape,
        alpha=8 * unit[:, 18],
        Re=2e5 * 25 ** unit[:, 19],
        n_crit=5 + 8 * unit[:, 20],
        model_size="large",
    )


NETLIST = EXAMPLES / "amplifier" / "amp.cir.tmpl"
# Wider than the example's sweep, so that no call fails: the peers cannot skip one.
MEASUREMENT = """ac dec 20 0.1 1G
meas ac gain MAX vdb(out)
let level = gain - 3
meas ac lower WHEN vdb(out)=$&level RISE=1
meas ac upper WHEN vdb(out)=$&level FALL=LAST
destroy all
"""
CALLS_PER_PROCESS = 100


def simulate_amplifier(unit: np.ndarray) -> dict[str, np.ndarray]:
    """The example amplifier in ngspice: its gain in dB and the logarithm of its bandwidth."""
    calls = _build_example_points("amplifier", unit)
    output_text = "".join(
        _run_ngspice(calls[i : i + CALLS_PER_PROCESS]) for i in range(0, len(calls), CALLS_PER_PROCESS)
    )
    gain, lower, upper = (
        np.array(re.findall(rf"^{name}\s*=\s*(\S+)", output_text, re.MULTILINE), float).reshape(len(unit))
        for name in ("gain", "lower", "upper")
    )
    return {"gain": gain, "bandwidth": np.log(upper - lower)}


def _run_ngspice(calls: list[dict[str, float]]) -> str:
    circuit = NETLIST.read_text().split(".control")[0]
    script = re.sub(r"{{ (\w+) }}", lambda match: str(calls[0][match[1]]), circuit) + ".control\n"
    for call in calls:
        for part, value in call.items():
            script += f"altermod QN BF = {value}\n" if part == "BF" else f"alter {part} = {value}\n"
        script += MEASUREMENT
    script += "quit\n.endc\n.end\n"
    return subprocess.run(["ngspice", "-b"], input=script, capture_output=True, text=True, check=False).stdout


def simulate_compressor(unit: np.ndarray) -> dict[str, np.ndarray]:
    """The example compressor on the middle 40% of its ranges, where no call fails."""
    rows = [simulate(**call) for call in _build_example_points("compressor", 0.3 + 0.4 * unit)]
    return {output: np.array([row[output] for row in rows]) for output in rows[0]}


def _build_example_points(example: str, unit: np.ndarray) -> list[dict[str, float]]:
    study = tomllib.loads((EXAMPLES / example / "study.toml").read_text())
    return Space.from_mapping(study["variables"]).unit_to_points(unit).to_dict("records")
