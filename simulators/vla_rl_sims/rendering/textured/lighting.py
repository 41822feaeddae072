"""OpenGL's fixed-function lighting of one vertex, with MuJoCo's lights and materials."""

import math
from typing import Any

import mujoco
import numpy as np

from vla_rl_sims.rendering.textured.compiled import inlined
from vla_rl_sims.rendering.textured.lanes import lanes, load
from vla_rl_sims.rendering.textured.vectors import clamp, dot, unit

_MAX_LIGHTS = 8
_POSITION, _DIRECTION, _AMBIENT, _DIFFUSE, _SPECULAR, _CONE, _ATTENUATION = range(7)
_ROWS = 7


class Lights:
    """The headlight and the active lights, as a table `[N, _ROWS, 4]` for `illuminate`."""

    def __init__(self, model: mujoco.MjModel) -> None:
        head = model.vis.headlight
        self._ids = np.flatnonzero(model.light_active)[: _MAX_LIGHTS - bool(head.active)]
        self._table = np.zeros((1 + len(self._ids), _ROWS, 4), np.float32)
        if head.active:
            self._table[0, _AMBIENT : _SPECULAR + 1, :3] = head.ambient, head.diffuse, head.specular
        elif len(self._ids) == 0:
            self._table[0, _AMBIENT, :3] = 0.3
        if hasattr(model, "light_type"):  # from MuJoCo 3.3.3
            spot = model.light_type != int(mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)
        else:
            spot = model.light_directional == 0
        for light, i in zip(self._table[1:], self._ids, strict=True):
            light[_AMBIENT : _SPECULAR + 1, :3] = (
                model.light_ambient[i],
                model.light_diffuse[i],
                model.light_specular[i],
            )
            light[_CONE, :3] = spot[i], math.cos(math.radians(model.light_cutoff[i])), model.light_exponent[i]
            light[_ATTENUATION, :3] = model.light_attenuation[i]

    def placed(self, positions: np.ndarray, directions: np.ndarray, gaze: np.ndarray) -> np.ndarray:
        table = self._table.copy()
        table[0, _DIRECTION, :3] = gaze
        table[1:, _POSITION, :3], table[1:, _DIRECTION, :3] = positions[self._ids], directions[self._ids]
        return table


@inlined
def illuminate(lights: np.ndarray, eye: Any, point: Any, normal: Any, colour: Any, finish: Any) -> Any:
    """RGB from 0 to 1. `finish` is the material's emission, specular strength and specular exponent."""
    towards_eye = unit(eye - point)
    total = colour * finish[0]
    for light in range(len(lights)):
        first = light * _ROWS
        cone, towards = load(lights, first + _CONE), 0 - load(lights, first + _DIRECTION)
        strength = np.float32(1)
        if cone[0]:
            offset = load(lights, first + _POSITION) - point
            distance = math.sqrt(dot(offset, offset))
            cosine, towards = dot(offset, towards) / distance, offset / distance
            if not cosine >= cone[1]:
                continue
            fading = dot(load(lights, first + _ATTENUATION), lanes(1, distance, distance * distance, 0))
            strength = _power(cosine, cone[2]) / fading
        lit, facing = load(lights, first + _AMBIENT) * colour, dot(normal, towards)
        if facing > 0:
            lit = lit + load(lights, first + _DIFFUSE) * colour * facing
            gleam = _power(dot(normal, unit(towards + towards_eye)), finish[2])
            lit = lit + load(lights, first + _SPECULAR) * (finish[1] * gleam)
        total = total + lit * strength
    return clamp(total, 0, 1)


@inlined
def _power(cosine: Any, exponent: Any) -> Any:
    if exponent * (np.float32(1) - cosine) > 8:  # under e^-8
        return np.float32(0)
    return max(cosine, np.float32(0)) ** exponent
