"""A fitted formula for the axial force on a hypersonic vehicle, from Luo and colleagues' paper."""


def axial_force(mach: float, reynolds: float, wall_temperature: float) -> dict[str, float]:
    return {"axial_force": 0.029 + 0.907 * (1 / mach**2 + reynolds**-0.25 + 0.26 / wall_temperature)}
