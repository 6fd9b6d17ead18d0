"""Third-party physics codes as black boxes. Each turns one point of the unit cube into named outputs.

`cost` is to be minimized, and a design is feasible where no entry of `margin` is negative. A call that fails
raises RuntimeError. A simulator's function name is its key in the records and on the command line.
"""

import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Outputs = dict[str, Any]


def scale_linear(unit: np.ndarray, low: Any, high: Any) -> np.ndarray:
    return low + unit * (high - low)


def scale_logarithmic(unit: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Like `between`, on a logarithmic scale."""
    return low * (high / low) ** unit


@cache
def _load_gas(mechanism: str) -> Any:
    import cantera

    return cantera.Solution(mechanism, transport_model=None)


def log_ignition_delay(mechanism: str, mixture: str, kelvin: float, unit: np.ndarray) -> float:
    """Cantera at 2 atm, with each reaction's rate off by up to a factor of 2."""
    import cantera

    gas = _load_gas(mechanism)
    for reaction, factor in enumerate(2 ** scale_linear(unit, -1, 1)):
        gas.set_multiplier(factor, reaction)
    gas.TPX = kelvin, 2 * cantera.one_atm, mixture
    reactor = cantera.IdealGasConstPressureReactor(gas, clone=False)
    network = cantera.ReactorNet([reactor])
    network.rtol, network.atol = 1e-7, 1e-13
    before = (kelvin, 0.0)
    while kelvin + 400 > reactor.T:
        before = (reactor.T, network.time)
        network.step()
    return float(np.log(np.interp(kelvin + 400, (before[0], reactor.T), (before[1], network.time))))


def ignition(unit: np.ndarray) -> Outputs:
    """Methane in air, with the 325 reactions of GRI-Mech 3.0."""
    return {"cost": log_ignition_delay("gri30.yaml", "CH4:1,O2:2,N2:7.52", 1400, unit)}


def hydrogen(unit: np.ndarray) -> Outputs:
    """Hydrogen in air, so near the crossover temperature that its 29 rates decide on which side it is."""
    return {"cost": log_ignition_delay("h2o2.yaml", "H2:2,O2:1,N2:3.76", 1000, unit)}


def safe_steam_cycle(unit: np.ndarray) -> Outputs:
    """`steam_cycle` on a part of its box where no call fails, as the peers cannot skip one."""
    from benchmarks.simulators.development import steam_cycle  # which imports this module

    shells, differences = scale_linear(unit[5:12], 0.35, 0.65), scale_linear(unit[12:], 0.25, 0.9)
    return steam_cycle(np.r_[unit[:4], 0.5 * unit[4], shells, differences])


def power_flow(case: dict[str, Any], unit: np.ndarray) -> Outputs:
    """PYPOWER: the generators' power and voltage, then the transformers' taps. One generator is the slack."""
    from pypower.api import ppoption, runpf, totcost

    generators, branches = case["gen"], case["branch"]
    count, tapped = len(generators), branches[:, 8] > 0
    slack = int(np.flatnonzero(generators[:, 0] == case["bus"][case["bus"][:, 1] == 3, 0])[0])
    others = np.arange(count) != slack
    generators[others, 1] = scale_linear(unit[: count - 1], 0.2, 1) * generators[others, 8]
    generators[:, 5] = scale_linear(unit[count - 1 : 2 * count - 1], 0.98, 1.08)
    branches[tapped, 8] *= scale_linear(unit[2 * count - 1 :], 0.95, 1.05)
    solved, converged = runpf(case, ppoption(VERBOSE=0, OUT_ALL=0))
    if not converged:
        raise RuntimeError("The power flow diverged.")
    power, volts = solved["gen"][:, 1], solved["bus"][solved["bus"][:, 1] == 1, 7]
    return {
        "cost": totcost(solved["gencost"], power).sum() / 1000,
        "losses": power.sum() - solved["bus"][:, 2].sum(),
        "lowest_voltage": volts.min(),
        "margin": np.r_[1 - abs(volts - 1) / 0.08, power[slack] / 100],
    }


def grid(unit: np.ndarray) -> Outputs:
    """The IEEE 57-bus network."""
    from pypower.api import case57

    return power_flow(case57(), unit)


@cache
def _load_network(name: str) -> tuple[Any, list[int], np.ndarray, np.ndarray, list[int]]:
    import wntr
    from wntr.epanet.toolkit import ENepanet

    source = Path(wntr.__file__).parent / "library" / "networks" / name
    epanet = ENepanet()
    epanet.ENopen(str(source), os.devnull, str(Path(tempfile.mkdtemp(), "out")))
    epanet.ENopenH()
    pipes = [i for i in range(1, epanet.ENgetcount(2) + 1) if epanet.ENgetlinktype(i) == 1]
    diameters, lengths = (np.array([epanet.ENgetlinkvalue(i, code) for i in pipes]) for code in (0, 1))
    nodes = range(1, epanet.ENgetcount(0) - epanet.ENgetcount(1) + 1)
    return epanet, pipes, diameters, lengths, [i for i in nodes if epanet.ENgetnodevalue(i, 1) > 0]


def water_network(name: str, min_psi: float, unit: np.ndarray) -> Outputs:
    """EPANET in steady state, with each pipe at 0.5 to 1.5 times its diameter."""
    epanet, pipes, diameters, lengths, customers = _load_network(name)
    sized = diameters * scale_linear(unit, 0.5, 1.5)
    for pipe, diameter in zip(pipes, sized, strict=True):
        epanet.ENsetlinkvalue(pipe, 0, diameter)
    epanet.ENinitH(10)
    epanet.ENrunH()
    epanet.errcodelist.clear()
    pressures = np.array([epanet.ENgetnodevalue(i, 11) for i in customers])
    return {
        "cost": lengths @ sized**1.5 / (lengths @ diameters**1.5),
        "mean_pressure": pressures.mean(),
        "margin": pressures / min_psi - 1,
    }


def water(unit: np.ndarray) -> Outputs:
    """EPANET's example network 3."""
    return water_network("Net3.inp", 35, unit)


def frame(unit: np.ndarray) -> Outputs:
    """OpenSees: a 12-storey, 3-bay frame in wind. Each storey sizes its outer and inner columns and beams."""
    import openseespy.opensees as ops

    depths = scale_linear(unit.reshape(12, 3), 0.3, np.array([1.0, 1.0, 0.9]))
    ops.wipe()
    ops.model("basic", "-ndm", 2, "-ndf", 3)
    for node in range(4 * 13):
        ops.node(node, 7.0 * (node % 4), 3.5 * (node // 4))
    ops.fixY(0.0, 1, 1, 1)
    ops.geomTransf("Linear", 1)
    ops.timeSeries("Constant", 1)
    ops.pattern("Plain", 1, 1)
    members, volume = [], 0.0
    for storey, (outer, inner, beam) in enumerate(depths):
        top = 4 * storey + 4
        columns = [(top - 4 + i, top + i, 3.5, size) for i, size in enumerate((outer, inner, inner, outer))]
        for start, end, length, depth in columns + [(top + i, top + i + 1, 7.0, beam) for i in range(3)]:
            ops.element("elasticBeamColumn", len(members), start, end, 0.4 * depth, 3e10, depth**3 / 30, 1)
            members.append(depth)
            volume += 0.4 * depth * length
        for i in range(4):
            ops.load(top + i, 12e3 + 1.5e3 * storey, -150e3 * (1 + (i in (1, 2))), 0)
    ops.system("BandSPD")
    ops.numberer("Plain")
    ops.constraints("Plain")
    ops.integrator("LoadControl", 1)
    ops.algorithm("Linear")
    ops.analysis("Static")
    ops.analyze(1)
    sway = np.array([ops.nodeDisp(4 * storey, 1) for storey in range(13)])
    forces, depth = abs(np.array([ops.basicForce(i) for i in range(len(members))])), np.array(members)
    stress = (forces[:, 0] / (0.4 * depth) + forces[:, 1:].max(axis=1) * 15 / depth**2).reshape(12, 7)
    return {
        "cost": volume,
        "sway": sway[-1],
        "worst_drift": np.diff(sway).max() / 3.5,
        "margin": np.r_[1 - np.diff(sway) / 3.5 * 220, 1 - stress.max(axis=1) / 35e6],
    }


NACA_2412 = np.array(
    [
        *(0.177, 0.183, 0.226, 0.190, 0.201, 0.200, 0.201, 0.209),
        *(-0.170, -0.121, -0.120, -0.066, -0.128, -0.052, -0.091, -0.070),
    ]
)


def airfoil(unit: np.ndarray) -> Outputs:
    """NeuralFoil around NACA 2412: 16 shape weights, both edges, alpha, Re and n_crit."""
    import neuralfoil

    weights = NACA_2412 + scale_linear(unit[:16], -0.08, 0.08)
    shape = {
        "upper_weights": weights[:8],
        "lower_weights": weights[8:],
        "leading_edge_weight": scale_linear(unit[16], -0.1, 0.2),
        "TE_thickness": 0.005 * unit[17],
    }
    aero = neuralfoil.get_aero_from_kulfan_parameters(
        shape, alpha=8 * unit[18], Re=2e5 * 25 ** unit[19], n_crit=5 + 8 * unit[20], model_size="large"
    )
    lift, drag, moment = (aero[name].item() for name in ("CL", "CD", "CM"))
    margin = np.array([moment / 0.06 + 1])
    return {"cost": -lift / drag, "lift": lift, "drag": drag, "moment": moment, "margin": margin}
