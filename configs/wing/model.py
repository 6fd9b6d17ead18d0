"""The weight of a light aircraft's wing, from Forrester, Sóbester and Keane (2008)."""

from math import cos, radians


def wing_weight(
    area: float,
    fuel: float,
    aspect_ratio: float,
    sweep: float,
    pressure: float,
    taper: float,
    thickness: float,
    load_factor: float,
    gross_weight: float,
    paint: float,
) -> dict[str, float]:
    swept = cos(radians(sweep))
    structure = (
        0.036
        * area**0.758
        * fuel**0.0035
        * (aspect_ratio / swept**2) ** 0.6
        * pressure**0.006
        * taper**0.04
        * (100 * thickness / swept) ** -0.3
        * (load_factor * gross_weight) ** 0.49
    )
    return {"weight": structure + area * paint}
