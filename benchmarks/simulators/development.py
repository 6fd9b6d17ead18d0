"""More simulators that the optimizer is tuned to, in the form of those in `simulators`."""

import re
import subprocess
from functools import cache
from typing import Any

import numpy as np

from benchmarks.simulators.cases import Case
from benchmarks.simulators.physics import Outputs, scale_linear, scale_logarithmic


def coating(unit: np.ndarray) -> Outputs:
    """tmm: a dichroic filter of 20 layers, titania and silica on glass, to reflect blue and pass red.

    Each layer is 0.6 to 1.4 quarter waves thick. The cost is the root mean square error of the transmittance.
    """
    import tmm

    indices = np.tile([2.35, 1.46], 10)
    stack = [1, *indices, 1.52], [np.inf, *scale_linear(unit, 0.6, 1.4) * 470 / 4 / indices, np.inf]
    stopped, passed = np.linspace(420, 520, 9), np.linspace(570, 750, 25)
    errors = [tmm.coh_tmm("s", *stack, 0, nm)["T"] - (nm in passed) for nm in (*stopped, *passed)]
    return {"cost": np.sqrt(np.mean(np.square(errors)))}


BEARINGS = np.arange(0.0, 360, 10)


@cache
def _load_farm() -> tuple[Any, float]:
    """The model, and the power of one turbine in free wind."""
    from floris import FlorisModel

    settings = FlorisModel.get_defaults()
    for steering in ("secondary_steering", "yaw_added_recovery", "transverse_velocities"):
        settings["wake"][f"enable_{steering}"] = False
    model, ones = FlorisModel(settings), np.ones(len(BEARINGS))
    model.set(wind_directions=BEARINGS, wind_speeds=8 * ones, turbulence_intensities=0.08 * ones)
    model.run()
    return model, model.get_farm_power().mean()


def wind_farm(unit: np.ndarray) -> Outputs:
    """FLORIS: 12 turbines of 5 MW, each placed within its own plot. The cost is the percent lost to wakes."""
    model, single_power = _load_farm()
    row, column = np.divmod(np.arange(12), 4)
    east, north = scale_linear(unit.reshape(2, 12), -170, 170)
    model.set(layout_x=630 * column + 150 * row + east, layout_y=600 * row + 40 * column + north)
    model.run()
    rose = sum(
        np.exp(concentration * np.cos(np.radians(BEARINGS - at)))
        for at, concentration in ((255, 2), (40, 1.2))
    )
    return {"cost": 100 * (1 - np.average(model.get_farm_power(), weights=rose) / (12 * single_power))}


# The large inductor closes the loop for the operating point alone.
OP_AMP = """two-stage op amp
vdd vdd 0 3.3
vin plus 0 dc 1.65 ac 1
ib vdd bias {bias}
mb bias bias 0 0 nb w=10u l=1u
m1 left minus tail 0 n0 w={w[0]} l={l[0]}
m2 first plus tail 0 n0 w={w[0]} l={l[0]}
m3 left left vdd vdd p1 w={w[1]} l={l[1]}
m4 first left vdd vdd p1 w={w[1]} l={l[1]}
m5 tail bias 0 0 n2 w={w[2]} l={l[2]}
m6 out first vdd vdd p3 w={w[3]} l={l[3]}
m7 out bias 0 0 n4 w={w[4]} l={l[4]}
rz first zero {resistor}
cc zero out {capacitor}
cl out 0 5p
lf out minus 1g
cf minus 0 1
{models}
.options reltol=1e-8 vntol=1e-10 abstol=1e-15
.control
set numdgt=14
op
print @m5[id] @m7[id] @m1[gm] @m3[gm] @m6[vdsat] @m7[vdsat] @m5[vdsat] v(tail) v(first) v(left)
ac dec 20 1 10g
print col vdb(out) cph(out)
quit
.endc
.end
"""


def _format_transistor_model(name: str, metres: float) -> str:
    kind = "nmos vto=0.6 kp=150u" if name[0] == "n" else "pmos vto=-0.7 kp=55u"
    shared = "gamma=0.45 phi=0.8 tox=8n cgso=0.25n cgdo=0.25n"
    return f".model {name} {kind} lambda={0.06e-6 / metres} {shared}"


def op_amp(unit: np.ndarray) -> Outputs:
    """ngspice: the least milliwatts for a two-stage CMOS amplifier. The centre misses its specification.

    The variables are five widths, five lengths, the bias current, and the compensation's two parts.
    """
    widths = 1e-6 * scale_logarithmic(
        unit[:5], np.array([8, 4, 8, 40, 30]), np.array([120, 60, 80, 500, 300])
    )
    lengths = 1e-6 * scale_logarithmic(unit[5:10], 0.4, 2)
    bias, capacitor, resistor = scale_logarithmic(
        unit[10:], np.array([1e-5, 7e-13, 100]), np.array([6e-5, 5e-12, 4e3])
    )
    names = ("nb", "n0", "p1", "n2", "p3", "n4")
    models = "\n".join(map(_format_transistor_model, names, (1e-6, *lengths), strict=True))
    deck = OP_AMP.format(
        w=widths, l=lengths, bias=bias, capacitor=capacitor, resistor=resistor, models=models
    )
    output = subprocess.run(["ngspice", "-b"], input=deck, capture_output=True, text=True, check=False).stdout
    sweep = np.array(re.findall(r"^\d+\t(\S+)\t(\S+)\t(\S+)", output, re.MULTILINE), float)
    if not len(sweep):
        raise RuntimeError("ngspice found no operating point.")
    at = {name: abs(float(value)) for name, value in re.findall(r"^(\S+) = (\S+)$", output, re.MULTILINE)}
    if not at["@m1[gm]"]:
        raise RuntimeError("The input pair is off.")
    hertz, decibels, phase = sweep.T
    falling = -np.minimum.accumulate(decibels)
    unity, lag = np.exp(np.interp(0, falling, np.log(hertz))), np.interp(0, falling, phase)
    slew = min(at["@m5[id]"] / capacitor, at["@m7[id]"] / (capacitor + 5e-12))
    noise = np.sqrt(16 / 3 * 4.14e-21 / at["@m1[gm]"] * (1 + at["@m3[gm]"] / at["@m1[gm]"]))
    area = 1e12 * (widths * lengths) @ [2, 2, 1, 1, 1] + 1e15 * capacitor / 4
    margins = (
        (decibels[0] - 84) / 20,
        np.log(unity / 40e6),
        (180 + np.degrees(lag) - 65) / 65,
        np.log(slew / 25e6),
        np.log(9e-9 / noise),
        1 - (at["@m6[vdsat]"] + at["@m7[vdsat]"]) / 0.5,
        np.log(900 / area),
    )
    return {"cost": 3.3e3 * (bias + at["@m5[id]"] + at["@m7[id]"]), "margin": np.array(margins)}


@cache
def _get_water_state() -> Any:
    import CoolProp

    return CoolProp.AbstractState("HEOS", "Water")


def _set_steam_state(pair: str, first: float, second: float) -> Any:
    """The shared state of water, set from one of CoolProp's input pairs."""
    import CoolProp

    try:
        _get_water_state().update(getattr(CoolProp, f"{pair}_INPUTS"), first, second)
    except ValueError as error:
        raise RuntimeError(str(error)) from error
    return _get_water_state()


def _compute_outlet_enthalpy(pascals: float, kelvin: float, outlet: float) -> float:
    """The enthalpy after a turbine."""
    inlet = _set_steam_state("PT", pascals, kelvin)
    enthalpy, entropy = inlet.hmass(), inlet.smass()
    return enthalpy - 0.88 * (enthalpy - _set_steam_state("PSmass", outlet, entropy).hmass())


def steam_cycle(unit: np.ndarray) -> Outputs:
    """CoolProp: dollars a megawatt hour from a reheat cycle with seven feedwater heaters.

    The variables are the pressure and temperature of live and reheated steam, the condenser's temperature,
    and each heater's saturation temperature and terminal difference. A call fails where a heater would run
    backwards or its temperatures cross.
    """
    live, reheat = scale_linear(unit[:2], np.array([120e5, 45e5]), np.array([210e5, 85e5]))
    hot, reheated = scale_linear(unit[2:4], 770, 880)
    cold = scale_linear(unit[4], 298, 330)
    shells = np.linspace(515, 353, 7) + scale_linear(unit[5:12], -15, 15)
    feeds = np.r_[shells - scale_linear(unit[12:], -2, 8), cold + 1]
    liquid = np.array([_set_steam_state("PT", live, kelvin).hmass() for kelvin in feeds])
    drained, drain, bled_work, conductance = 0.0, 0.0, 0.0, 0.0
    condenser, condensate = _set_steam_state("QT", 0, cold).p(), _get_water_state().hmass()
    exhaust = _compute_outlet_enthalpy(reheat, reheated, condenser)
    for i, shell in enumerate(shells):
        pascals, saturated = _set_steam_state("QT", 0, shell).p(), _get_water_state().hmass()
        vapour, bleed = (
            _set_steam_state("QT", 1, shell).hmass(),
            _compute_outlet_enthalpy(reheat, reheated, pascals),
        )
        rise = liquid[i] - liquid[i + 1]
        flow = (rise - drained * (drain - saturated)) / (bleed - saturated)
        if flow <= 0 or rise <= 0 or pascals >= reheat:
            raise RuntimeError(f"Heater {i} runs backwards.")
        capacity = rise / (feeds[i] - feeds[i + 1])
        # Half the superheat warms the feedwater after it leaves the condensing zone.
        pinch = shell - feeds[i] + 0.5 * flow * max(bleed - vapour, 0) / capacity
        if pinch <= 0 or shell - feeds[i + 1] <= pinch:
            raise RuntimeError(f"The temperatures cross in heater {i}.")
        conductance += capacity * np.log((shell - feeds[i + 1]) / pinch)
        drained, drain, bled_work = drained + flow, saturated, bled_work + flow * (bleed - exhaust)
    first, second = (
        _set_steam_state("PT", live, hot).hmass(),
        _set_steam_state("PT", reheat, reheated).hmass(),
    )
    crossover = _compute_outlet_enthalpy(live, hot, reheat)
    heat = first - liquid[0] + second - crossover
    work = first - crossover + second - exhaust - bled_work - (liquid[-1] - condensate)
    alloys = live / 165e5 * np.exp((hot - 825) / 45) + 0.6 * np.exp((reheated - 825) / 45)
    surfaces = 3 * conductance + 16 * (heat - work) / (cold - 293)
    dryness = (exhaust - condensate) / (_set_steam_state("QT", 1, cold).hmass() - condensate)
    return {
        "cost": 20 * heat / work + 0.5 * alloys + surfaces / work,
        "margin": np.array([(dryness - 0.88) / 0.05, (520 - feeds[0]) / 20]),
    }


CASES = [
    Case(coating, 20, (100,)),
    Case(wind_farm, 24, (120,)),
    Case(op_amp, 13, (75,)),
    Case(steam_cycle, 19, (95,)),
]
