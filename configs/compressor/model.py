"""A small meanline model of a ten-stage axial compressor.

It is a stand-in for a real design code, to show screening with many variables and failing calls. It has
velocity triangles, loss coefficients and stage stacking, but its correlations are rough, so design nothing
with it.
"""

from math import cos, hypot, pi, radians, sin, sqrt

STAGES = 10
GAMMA, GAS_CONSTANT = 1.4, 287.05
CP = GAMMA * GAS_CONSTANT / (GAMMA - 1)
ISENTROPIC = GAMMA / (GAMMA - 1)
# Lieblein's diffusion factor: losses grow past the first value, and the row stalls past the second.
LOADED, STALLED = 0.45, 0.7
# The casing's radius at the inlet, over the first rotor's tip radius.
FLARE = 1.08


def simulate(**values: float) -> dict[str, float]:
    """The overall pressure ratio, the isentropic efficiency and the length in metres."""
    stages = [
        {name.rpartition("_")[0]: value for name, value in values.items() if name.endswith(f"_{number}")}
        for number in range(1, STAGES + 1)
    ]
    flow, temperature = values["mass_flow"], values["inlet_temperature"]
    pressure = values["inlet_pressure"]
    spin = values["rpm"] * pi / 30

    # The inlet guide vane turns the flow from axial to the first rotor's angle.
    mach, blockage = values["igv_mach"], values["igv_blockage"]
    area = annulus_area(flow, temperature, pressure, mach, 0.0, blockage)
    length = span(FLARE * stages[0]["tip_radius"], area, "the inlet") / values["igv_aspect_ratio"]
    length *= 1 + values["igv_row_space"]
    pressure *= recovery(values["igv_loss"] + 0.005 * values["igv_solidity"], mach)

    exits = [(stage["rotor_inlet_mach"], radians(stage["rotor_inlet_angle"])) for stage in stages[1:]]
    exits.append((values["exit_mach"], 0.0))
    for number, (stage, leaving) in enumerate(zip(stages, exits, strict=True), 1):
        mach, angle = stage["rotor_inlet_mach"], radians(stage["rotor_inlet_angle"])
        area = annulus_area(flow, temperature, pressure, mach, angle, blockage)
        height = span(stage["tip_radius"], area, f"stage {number}")
        blade_speed = spin * (stage["tip_radius"] - height / 2)
        clearance = values["clearance_ratio"] * stage["tip_radius"] / height
        pressure *= stage_pressure_ratio(stage, number, temperature, blade_speed, clearance, leaving)
        temperature += stage["temperature_rise"]
        for row in ("rotor", "stator"):
            axial_chord = 0.8 * height / stage[f"{row}_aspect_ratio"]
            length += axial_chord * (1 + stage[f"{row}_row_space"])
        flow *= 1 - stage["bleed"] / 100
        blockage = stage["exit_blockage"]

    ratio = pressure / values["inlet_pressure"]
    efficiency = (ratio ** (1 / ISENTROPIC) - 1) / (temperature / values["inlet_temperature"] - 1)
    return {"pressure_ratio": ratio, "efficiency": efficiency, "length": length}


def stage_pressure_ratio(
    stage: dict[str, float],
    number: int,
    temperature: float,
    blade_speed: float,
    clearance: float,
    leaving: tuple[float, float],
) -> float:
    """`leaving` is the Mach number and flow angle that the stator must deliver."""
    heated = temperature + stage["temperature_rise"]
    speed, angle = velocity(stage["rotor_inlet_mach"], temperature), radians(stage["rotor_inlet_angle"])
    axial, swirl = speed * cos(angle), speed * sin(angle)
    # Euler's equation gives the turning that the temperature rise needs.
    turning = CP * stage["temperature_rise"] / blade_speed
    axial_after, swirl_after = axial * stage["axial_velocity_ratio"], swirl + turning
    speed_after = hypot(axial_after, swirl_after)

    relative = hypot(axial, blade_speed - swirl)
    relative_after = hypot(axial_after, blade_speed - swirl_after)
    load = diffusion(relative, relative_after, turning, stage["rotor_solidity"], f"rotor {number}")
    rotor_loss = loss(stage["rotor_loss"], load, stage["rotor_aspect_ratio"]) + 0.6 * clearance

    speed_out = velocity(leaving[0], heated)
    straightening = swirl_after - speed_out * sin(leaving[1])
    load = diffusion(speed_after, speed_out, straightening, stage["stator_solidity"], f"stator {number}")
    stator_loss = loss(stage["stator_loss"], load, stage["stator_aspect_ratio"])

    return (
        (heated / temperature) ** ISENTROPIC
        * recovery(rotor_loss, relative / sound_speed(temperature, speed))
        * recovery(stator_loss, speed_after / sound_speed(heated, speed_after))
    )


def diffusion(speed_in: float, speed_out: float, turning: float, solidity: float, row: str) -> float:
    factor = 1 - speed_out / speed_in + abs(turning) / (2 * solidity * speed_in)
    if factor > STALLED:
        raise ValueError(f"{row} stalls: its diffusion factor is past {STALLED}")
    return factor


def loss(profile: float, load: float, aspect_ratio: float) -> float:
    """The given profile loss, raised by high loading, plus the end walls' share."""
    return profile * (1 + 8 * max(0.0, load - LOADED) ** 2) + 0.01 / aspect_ratio


def recovery(loss_coefficient: float, mach: float) -> float:
    """The share of total pressure that a row keeps."""
    return 1 - loss_coefficient * (1 - stagnation(mach) ** -ISENTROPIC)


def annulus_area(
    flow: float, temperature: float, pressure: float, mach: float, angle: float, blockage: float
) -> float:
    density = pressure / (GAS_CONSTANT * temperature) * stagnation(mach) ** (1 - ISENTROPIC)
    return flow / (density * velocity(mach, temperature) * cos(angle) * blockage)


def span(tip_radius: float, area: float, place: str) -> float:
    if area >= pi * tip_radius**2:
        raise ValueError(f"the flow does not fit through {place}, even with no hub")
    return tip_radius - sqrt(tip_radius**2 - area / pi)


def stagnation(mach: float) -> float:
    """Total over static temperature."""
    return 1 + (GAMMA - 1) / 2 * mach**2


def velocity(mach: float, total_temperature: float) -> float:
    return mach * sqrt(GAMMA * GAS_CONSTANT * total_temperature / stagnation(mach))


def sound_speed(total_temperature: float, speed: float) -> float:
    static = total_temperature - speed**2 / (2 * CP)
    if static <= 0:
        raise ValueError("the flow would need more energy than it has")
    return sqrt(GAMMA * GAS_CONSTANT * static)
