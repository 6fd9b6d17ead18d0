"""Lift, drag and moment of an airfoil from NeuralFoil, with its shape as Kulfan (CST) weights."""

import neuralfoil
import numpy as np


def coefficients(
    leading_edge: float, trailing_edge: float, alpha: float, Re: float, n_crit: float, **weights: float
) -> dict[str, float]:
    shape = {
        "upper_weights": np.array([weights[f"upper_{i}"] for i in range(1, 9)]),
        "lower_weights": np.array([weights[f"lower_{i}"] for i in range(1, 9)]),
        "leading_edge_weight": leading_edge,
        "TE_thickness": trailing_edge,
    }
    aero = neuralfoil.get_aero_from_kulfan_parameters(
        shape, alpha=alpha, Re=Re, n_crit=n_crit, model_size="large"
    )
    return {name: aero[name].item() for name in ("CL", "CD", "CM")}
