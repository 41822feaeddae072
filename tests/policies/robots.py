"""Made-up robots of any size, their demonstrations, and a small model of every family."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch

from vla_rl.contracts import ActionPart, ActionSpec, EnvSpec, Observation, Task, World, WorldConfig
from vla_rl.policy import Motion, TokenPolicy
from vla_rl.policy.checks import probe_observation
from vla_rl_policies.diffusion import DiffusionTinyConfig
from vla_rl_policies.mini import MiniBlindConfig, MiniConfig, MiniDiffusionConfig, MiniTokenConfig
from vla_rl_policies.openvla import OFTL1TinyConfig, OFTTinyConfig, OpenVLATinyConfig
from vla_rl_policies.pi0 import Pi0TinyConfig, Pi05TinyConfig
from vla_rl_policies.smolvla import SmolVLATinyConfig

CPU = torch.device("cpu")
ROWS = 120

STARTS = {
    "mini": partial(MiniConfig, new_robot=True),
    "mini_diffusion": partial(MiniDiffusionConfig, new_robot=True),
    "mini_token": partial(MiniTokenConfig, new_robot=True),
    "mini_blind": MiniBlindConfig,
    "pi0": Pi0TinyConfig,
    "pi05": Pi05TinyConfig,
    "smolvla": SmolVLATinyConfig,
    "diffusion": DiffusionTinyConfig,
    "openvla": partial(OpenVLATinyConfig, train="expert"),
    "openvla_oft": partial(OFTTinyConfig, train="expert"),
    "openvla_oft_l1": OFTL1TinyConfig,
}
"""By family, the settings with which `sft` takes any robot."""


def families(*names):
    def marks(name):
        extra = pytest.mark.openvla if name.startswith("openvla") else pytest.mark.lerobot
        return [] if name.startswith("mini") else [extra, pytest.mark.slow]

    return [pytest.param(name, marks=marks(name)) for name in names or STARTS]


def saved(policy, family, folder):
    """The settings that load `policy` from `folder`."""
    folder.mkdir()
    policy.save(folder)
    return replace(STARTS[family](), path=str(folder), new_robot=False)


def robot(action, state=3, cameras=(("scene", (16, 16)),), instruction="go"):
    return EnvSpec("puppet", "puppet", (Task(0, "go", instruction, ROWS),), dict(cameras), {"joints": state}, action)


def joints(size):
    return ActionSpec(size=size, space="joint", mode="absolute", gripper_close=0, gripper_open=0)


def motions(spec, actions, states=None, conventions=None):
    if states is None:
        states = np.random.default_rng(0).normal(size=(len(actions), spec.state["joints"]))
    seen = Observation({}, {"joints": np.float32(states)}, (spec.tasks[0].instruction,) * len(actions))
    return [Motion(seen, np.float32(actions), conventions)]


@torch.no_grad()
def through_head(policy, actions, seen):
    """The head's targets for `actions` `[N, D]`, and what the environment gets if the head meets them."""
    context = policy.condition(policy.encode(seen))
    targets = given = policy.from_env(torch.as_tensor(actions, dtype=torch.float32)[None], context)
    if isinstance(policy, TokenPolicy):
        given = policy.from_tokens(policy.to_tokens(targets))
    elif clip := getattr(getattr(policy, "schedule", None), "clip", None):
        given = targets.clamp(-clip, clip)
    return targets[0].numpy(), policy.to_env(given, context)[0].numpy()


def round_trip(policy, spec, actions):
    return through_head(policy, actions, probe_observation(spec, 1, policy.history))


def assert_same_actions(policy, found, taught):
    """To float32's rounding, and for tokens to a bin of each coordinate's range."""
    spans = np.maximum(np.ptp(taught, axis=0), 1e-3)
    share = 1 / (policy.bins - 1) * (1.6 if policy.bins < 256 else 1) if isinstance(policy, TokenPolicy) else 1e-4
    np.testing.assert_array_less(np.abs(found - taught) / (share * spans + 1e-6 * np.abs(taught).max(axis=0)), 1)


def random_script(seed):
    """An action of one to three arms in random units, with grippers anywhere or none, and `ROWS` rows of it."""
    rng, parts, columns = np.random.default_rng(seed), [], []
    for arm in range(rng.integers(1, 4)):
        size, unit = int(rng.integers(1, 6)), 10.0 ** rng.integers(-2, 4)
        centre = unit * rng.uniform(-20, 20)
        parts.append(ActionPart(f"arm{arm}", "joints", size, "absolute", low=centre - unit, high=centre + unit))
        columns.append(centre + unit * rng.uniform(-1, 1, (ROWS, size)))
        habit = rng.choice(["constant", "rare", "varied"])
        if habit != "varied":
            columns[-1][int(habit == "rare") :, 0] = centre
        if rng.random() < 0.7 and seed % 4:
            closes, opens = [(1, -1), (-1, 1), (0, 1), (255, 0), (0, 0.04)][rng.integers(5)]
            shut = [rng.random(ROWS), rng.random(ROWS) < 0.5, np.arange(ROWS) == 7][rng.integers(3)]
            place = int(rng.integers(len(parts) + 1))
            parts.insert(place, ActionPart(f"hand{arm}", "gripper", close=closes, open=opens))
            columns.insert(place, opens + (closes - opens) * shut[:, None])
    return ActionSpec(space="joint", mode="absolute", parts=tuple(parts)), np.float32(np.hstack(columns))


class Puppet(World):
    """Its expert plays a script, and its state tells the row."""

    def __init__(self, script):
        self.script = script

    def reset(self, episode):
        self.row = 0

    def act(self, action):
        self.row += 1
        return self.row == ROWS

    def observe(self):
        return {"scene": np.zeros((16, 16, 3), np.uint8)}, {"joints": np.array([self.row, 0.0, 1000.0])}

    def expert_action(self, imperfection):
        return self.script[self.row]


@dataclass
class PuppetConfig(WorldConfig):
    suite: str = "puppet"
    workers: int | None = 0
    script: int = 0

    def describe(self):
        return robot(random_script(self.script)[0])

    def make_world(self):
        return Puppet(random_script(self.script)[1])
