"""A running Isaac Lab task, manager-based or direct. Only this module touches Isaac Lab's private attributes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

from vla_rl.contracts import Array, InputError, to_numpy, unknown
from vla_rl_sims.isaac.batch import IsaacTask, seeded, uses_randomness
from vla_rl_sims.isaac.launch import start_task

if TYPE_CHECKING:
    from vla_rl_sims.isaac.config import IsaacConfig


class LabTask(IsaacTask):
    """Isaac Lab resets a finished slot within the step, and every reset goes through `_reset_idx`.

    That method is replaced by one that resets only what `reset` asks for. The finished scene is then still there
    to be drawn, which `extras["final_obs"]` would allow only if every step drew.
    """

    def __init__(self, config: IsaacConfig, size: int) -> None:
        self.env = env = start_task(config, size)
        self.size, self.action_size = size, int(np.prod(env.single_action_space.shape))
        self.rate_hz, self.origins = 1 / env.step_dt, to_numpy(env.scene.env_origins)
        self._due: dict[int, int] = {}
        self._results: dict[str, Any] = {}
        # A manager-based task without reward terms returns zeros, from which reward=env would learn nothing.
        self._has_rewards = not hasattr(env, "reward_manager") or bool(env.reward_manager.active_terms)
        # Isaac Lab's own manager-based reset begins with the scene's. A task's own may do anything.
        self._together = type(env)._reset_idx.__module__ == "isaaclab.envs.manager_based_rl_env"
        self._reset_slots, env._reset_idx = env._reset_idx, self._reset_due

    def reset(self, seeds: Mapping[int, int]) -> None:
        self._due = dict(seeds)
        with seeded(min(seeds.values(), default=0), self.env.device):
            observation, extras = self.env.reset()
        self._results = {**observation, "extras": extras}

    def step(self, actions: np.ndarray, seed: int) -> None:
        import torch

        with seeded(seed, self.env.device):
            outcome = self.env.step(torch.tensor(actions, device=self.env.device))
        observation, rewards, terminated, truncated, extras = outcome
        self.rewards = rewards if self._has_rewards else None
        self._results = {**observation, "extras": extras, "terminated": terminated, "truncated": truncated}
        if manager := getattr(self.env, "termination_manager", None):
            self._results["terminations"] = {name: manager.get_term(name) for name in manager.active_terms}

    def results(self) -> dict[str, Any]:
        return self._results

    def fetch(self, path: str) -> Array | None:
        """Also read `scene/CAMERA`, which draws that camera, and `scene/NAME/FIELD` of an asset or a sensor."""
        root, _, rest = path.partition("/")
        if root != "scene":
            return super().fetch(path)
        import torch

        (name, *fields), scene = rest.split("/"), self.env.scene
        offered = [*scene.articulations, *scene.rigid_objects, *scene.sensors]
        if name not in offered:
            raise unknown(f"name in {path}:", name, offered)
        with torch.inference_mode(False):  # reading updates the sensor's buffers
            data = scene[name].data
            if not fields and not hasattr(data, "output"):
                raise InputError(f"{path} is no camera, so a field of its data must follow, as in {path}/joint_pos.")
            values = self.follow(data, fields or ["output", "rgb"], path)
        if path.endswith(("pos_w", "pose_w")):
            values = values.clone()
            values[..., :3] -= scene.env_origins.reshape(self.size, *[1] * (values.ndim - 2), 3)
        return values

    def close(self) -> None:
        self.env.close()

    def _reset_due(self, env_ids: object) -> None:
        """Reset the slots that `reset` named, one by one: a shared random draw would tie each start to the others."""
        import torch

        due, self._due = self._due, {}
        if not due:
            return
        slots = torch.tensor(list(due), dtype=torch.int32, device=self.env.device)
        with self._scene_reset_together(slots):
            for place, seed in enumerate(due.values()):
                with seeded(seed, self.env.device):
                    self._reset_slots(slots[place : place + 1])
        self._update_frame_sensors()

    def _scene_reset_together(self, slots: Any) -> AbstractContextManager[Any]:
        """Reset the assets and sensors of all `slots` at once. In the returned context, slots skip that step.

        If that draws random numbers, as delayed actuators do, each slot's own reset does it over.
        """
        if self._together and len(slots) > 1:
            self._together = not uses_randomness(lambda: self.env.scene.reset(slots), self.env.device)
            if self._together:
                return mock.patch.object(self.env.scene, "reset", lambda env_ids: None)
        return nullcontext()

    def _update_frame_sensors(self) -> None:
        """Update the frame sensors. Newton does so only in a step, so a tool's first pose would be stale."""
        physics = self.env.sim.physics_manager
        if sensors := getattr(physics, "_newton_frame_transform_sensors", None):
            self.env.sim.forward()
            for sensor in sensors:
                sensor.update(physics.get_state_0())
