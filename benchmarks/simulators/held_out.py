"""Simulators that vitalfew is never tuned to, in the form of those in `simulators`."""

from functools import cache
from typing import Any

import numpy as np

from benchmarks.simulators.cases import Case
from benchmarks.simulators.physics import Outputs, scale_linear, scale_logarithmic


def magnet(unit: np.ndarray) -> Outputs:
    """Magpylib: a portable MRI magnet of 11 mirrored pairs of Halbach rings, by radius and position.

    The cost is the field's standard deviation on a sphere of 20 cm, in thousandths of its mean.
    """
    import magpylib

    radii = scale_linear(unit[:11], 0.145, 0.195)
    positions = 0.024 * (np.arange(11) + 0.5) + scale_linear(unit[11:], -0.005, 0.005)
    ring, angle = (grid.ravel() for grid in np.meshgrid(np.arange(22), np.arange(20) * np.pi / 10))
    radius, axial = np.tile(radii, 2)[ring], np.r_[positions, -positions][ring]
    cubes = np.column_stack([radius * np.cos(angle), radius * np.sin(angle), axial])
    moments = 1.8 * np.column_stack([np.cos(2 * angle), np.sin(2 * angle), 0 * angle])
    # One octant serves, by symmetry.
    height, turn = (
        grid.ravel() for grid in np.meshgrid(np.arange(0.5, 10) / 10, np.arange(0.5, 4) * np.pi / 8)
    )
    probes = 0.1 * np.column_stack([*(np.sqrt(1 - height**2) * [np.cos(turn), np.sin(turn)]), height])
    offsets = (probes[:, None] - cubes).reshape(-1, 3)
    fields = magpylib.core.dipole_Hfield(offsets, np.tile(moments, (len(probes), 1)))
    strength = np.linalg.norm(fields.reshape(len(probes), -1, 3).sum(axis=1), axis=1)
    return {"cost": 1000 * strength.std() / strength.mean()}


GAINS = np.array([[4.05, 1.77, 5.88], [5.39, 5.72, 6.90], [4.38, 4.42, 7.20]])
LAGS = np.array([[50, 60, 50], [50, 60, 40], [33, 44, 19]])
DELAYS = np.array([[27, 28, 27], [18, 14, 15], [20, 22, 0]])


@cache
def _build_fractionator() -> Any:
    """Gains, lags and delays in minutes, the delays by Pade approximants."""
    import control

    paths = [
        control.ss(control.tf(gain, [lag, 1]) * control.tf(*control.pade(delay, 3)))
        for gain, lag, delay in zip(GAINS.flat, LAGS.flat, DELAYS.flat, strict=True)
    ]
    plant = control.append(*paths)
    fan, total = np.tile(np.eye(3), (3, 1)), np.kron(np.eye(3), np.ones(3))
    return control.ss(plant.A, plant.B @ fan, total @ plant.C, 0)


def controller(unit: np.ndarray) -> Outputs:
    """python-control: a full 3 by 3 PI controller for a heavy-oil fractionator, about three single loops.

    The cost is the logarithm of the squared error and effort, integrated after a step in each set point.
    """
    import control

    loops = np.diag([0.25, 0.25, 0.4])
    proportional, integral = loops + scale_linear(unit.reshape(2, 3, 3), -0.4, 0.4)
    pi = control.ss(np.zeros((3, 3)), np.eye(3), integral / 70, proportional)
    error = control.feedback(control.ss([], [], [], np.eye(3)), _build_fractionator() * pi)
    outputs = control.ss(np.zeros((3, 3)), np.eye(3), np.r_[0 * loops, pi.C], np.r_[np.eye(3), pi.D]) * error
    sampled, minutes = control.c2d(outputs, 2.0), np.arange(0, 400, 2.0)
    steps = (np.outer(step, np.ones(len(minutes))) for step in np.eye(3))
    squares = sum(control.forced_response(sampled, minutes, step).y ** 2 for step in steps)
    return {"cost": np.log(2 * (squares[:3].sum() + 0.1 * squares[3:].sum()) / 30)}


def wing(unit: np.ndarray) -> Outputs:
    """AeroSandbox's vortex lattice: the drag in newtons of a drone's wing at 25 m/s.

    The variables are six chords, six twists, the span and the sweep. The wing must lift the drone and its own
    spar, stay clear of the stall, and trim.
    """
    import aerosandbox as asb

    chords = scale_linear(unit[:6], 0.5, 1.5) * np.linspace(0.34, 0.22, 6)
    twists, half, sweep = (
        scale_linear(unit[6:12], 2, 10),
        scale_linear(unit[12], 1.2, 2.2),
        scale_linear(unit[13], 0, 0.25),
    )
    stations, section = half * np.sin(np.linspace(0, np.pi / 2, 6)), _load_airfoil()
    sections = [
        asb.WingXSec([sweep * y - chord / 4, y, 0], chord, twist, section)
        for y, chord, twist in zip(stations, chords, twists, strict=True)
    ]
    airplane = asb.Airplane(wings=[asb.Wing(xsecs=sections, symmetric=True)], xyz_ref=[0.08, 0, 0])
    flight = asb.OperatingPoint(velocity=25, alpha=0)
    lattice = asb.VortexLatticeMethod(airplane, flight, spanwise_resolution=4, chordwise_resolution=1)
    totals, pressure = lattice.run(), flight.dynamic_pressure()
    lifts, areas, y = lattice.forces_geometry[:, 2], lattice.areas, abs(lattice.vortex_centers[:, 1])
    local, chord = lifts / (pressure * areas), np.interp(y, stations, chords)
    profile = pressure * areas @ ((0.008 + 0.005 * local**4) * (chord / 0.28) ** -0.4)
    widths, bending = areas / chord, np.maximum(y - y[:, None], 0) @ lifts / 2
    weight = 150 + 20 * areas.sum() + 0.1 * widths @ (abs(bending) / chord)
    margins = totals["L"] / weight - 1, 1 - local.max() / 0.8, 1 + totals["m_b"] / (0.05 * weight)
    return {"cost": totals["D"] + profile, "margin": np.array(margins)}


@cache
def _load_airfoil() -> Any:
    import aerosandbox as asb

    return asb.Airfoil("naca0012")


@cache
def _load_hydrocarbons() -> Any:
    """GRI-Mech 3.0 without oxygen and nitrogen, and with steam as an inert diluent."""
    import cantera

    full = cantera.Solution("gri30.yaml", transport_model=None)
    species = [
        entry for entry in full.species() if set(entry.composition) <= {"C", "H"} or entry.name == "H2O"
    ]
    names = {entry.name for entry in species}
    reactions = [entry for entry in full.reactions() if {*entry.reactants, *entry.products} <= names]
    return cantera.Solution(thermo="ideal-gas", kinetics="gas", species=species, reactions=reactions)


def cracker(unit: np.ndarray) -> Outputs:
    """Cantera: the loss in dollars a tonne of ethane, which is negative, from a steam cracker's coil.

    The variables are the wall temperatures of 12 zones, the residence time, the steam and the pressure.
    Acetylene and the rate of coking are limited.
    """
    import cantera

    walls, seconds = scale_linear(unit[:12], 1050, 1350), scale_logarithmic(unit[12], 0.1, 0.8)
    steam, bars = scale_linear(unit[13], 0.2, 0.8), scale_linear(unit[14], 1.5, 3.5)
    gas = _load_hydrocarbons()
    gas.TPY = 900, 1e5 * bars, {"C2H6": 1, "H2O": steam}
    cold, coking = gas.enthalpy_mass, 0.0
    for kelvin in walls:
        reactor = cantera.IdealGasConstPressureReactor(gas, clone=False)
        furnace = cantera.Solution(thermo="ideal-gas", species=[gas.species("H2O")])
        furnace.TP = kelvin, 1e5
        cantera.Wall(cantera.Reservoir(furnace, clone=False), reactor, A=1, U=4.5e4 * reactor.mass)
        network = cantera.ReactorNet([reactor])
        network.rtol, network.atol = 1e-8, 1e-14
        network.advance(seconds / 12)
        gas = reactor.phase
        precursors = bars * gas.X[[gas.species_index(name) for name in ("C2H4", "C2H2")]] @ [1, 10]
        coking += precursors * np.exp(15000 * (1 / 1200 - 2 / (kelvin + gas.T))) / 12
    yields = gas.Y[[gas.species_index(name) for name in ("C2H4", "C2H6", "H2", "CH4", "C2H2")]] * (1 + steam)
    gigajoules = (gas.enthalpy_mass - cold) * (1 + steam) / 1e6
    spent = 300 + 9 * gigajoules + 40 * steam + 30 * np.log(3.5 / bars) + 60 * seconds
    return {
        "cost": spent - yields @ [900, 200, 900, 180, 300],
        "margin": np.array([1 - yields[4] / 0.015, 1 - coking / 0.4]),
    }


@cache
def _build_bracket() -> tuple[Any, Any, np.ndarray]:
    """The basis, the load, and the patch of each element."""
    import skfem

    mesh = skfem.MeshQuad.init_tensor(np.linspace(0, 0.8, 17), np.linspace(0, 0.4, 9))
    basis = skfem.Basis(mesh, skfem.ElementVector(skfem.ElementQuad1()), intorder=2)
    load = basis.zeros()
    tip = basis.get_dofs(lambda x: np.isclose(x[0], 0.8) & (x[1] < 0.2)).nodal["u^2"]
    load[tip] = -1e5 / len(tip)
    column, row = (mesh.p[:, mesh.t].mean(axis=1) // 0.1).astype(int)
    return basis, load, 4 * column + row


def plate(unit: np.ndarray) -> Outputs:
    """scikit-fem: the kilograms of a milled steel bracket, with 32 patches from 4 to 40 mm thick.

    Each patch's stress is limited, and so is the deflection.
    """
    import skfem
    from skfem.helpers import ddot, sym_grad
    from skfem.models.elasticity import lame_parameters, linear_stress

    basis, load, patches = _build_bracket()
    thickness, (bulk, shear) = scale_linear(unit, 0.004, 0.04), lame_parameters(210e9, 0.3)
    stress = linear_stress(2 * bulk * shear / (bulk + 2 * shear), shear)
    local = thickness[patches, None]
    stiffness = skfem.BilinearForm(lambda u, v, _: local * ddot(stress(sym_grad(u)), sym_grad(v)))
    clamped = basis.get_dofs(lambda x: np.isclose(x[0], 0))
    displacements = skfem.solve(*skfem.condense(stiffness.assemble(basis), load, D=clamped))
    (xx, xy), (_, yy) = stress(sym_grad(basis.interpolate(displacements)))
    squares = (xx**2 - xx * yy + yy**2 + 3 * xy**2).mean(axis=1)
    mises = np.sqrt(np.bincount(patches, squares) / np.bincount(patches))
    deflection = load @ displacements / 1e5
    return {
        "cost": 78.5 * thickness.sum(),
        "deflection": deflection,
        "margin": np.r_[1 - mises / 100e6, 1 - deflection / 1.4e-3],
    }


@cache
def _build_well_field() -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The basis, the zone of each element, the river's nodes, the pumping, and the observed node."""
    import skfem

    mesh = skfem.MeshTri.init_tensor(np.linspace(0, 2400, 25), np.linspace(0, 1800, 19))
    basis = skfem.Basis(mesh, skfem.ElementTriP1(), intorder=1)
    column, row = (mesh.p[:, mesh.t].mean(axis=1) // 200).astype(int)
    *wells, observed = (
        np.hypot(*(mesh.p.T - at).T).argmin() for at in ((700, 500), (1500, 1300), (500, 700))
    )
    pumping = basis.zeros()
    pumping[wells] = 0.03, 0.005
    return basis, 9 * column + row, np.flatnonzero(mesh.p[0] == 0), pumping, observed


def aquifer(unit: np.ndarray) -> Outputs:
    """scikit-fem: the metres that two wells near a river draw down at a third, in a confined aquifer.

    The variables are the transmissivities of 108 zones, each unknown within a factor of 20.
    """
    import skfem
    from skfem.helpers import dot, grad

    basis, zones, river, pumping, observed = _build_well_field()
    local = scale_logarithmic(unit, 1e-3, 2e-2)[zones, None]
    conductance = skfem.BilinearForm(lambda u, v, _: local * dot(grad(u), grad(v)))
    return {"drawdown": skfem.solve(*skfem.condense(conductance.assemble(basis), pumping, D=river))[observed]}


CASES = [
    Case(magnet, 22, (110,)),
    Case(controller, 18, (90,)),
    Case(wing, 14, (80,)),
    Case(cracker, 15, (75,)),
    Case(plate, 32, (150,)),
]
SCREENING = [
    Case(magnet, 22, (60, 120)),
    Case(controller, 18, (54, 108)),
    Case(wing, 14, (42, 84)),
    Case(plate, 32, (80, 160), "deflection"),
    Case(aquifer, 108, (220, 440), "drawdown"),
]
