"""Each check must catch its fault, planted in a real simulator."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import vla_rl
from vla_rl.contracts import InputError, RunError, World
from vla_rl_sims.tabletop import TabletopConfig


class Faulty(World):
    def __init__(self, world, fault, shared):
        self.world, self.fault, self.shared = world, fault, shared
        self.resets, self.frames, self.stale = 0, None, False
        shared.append(self)

    def reset(self, episode):
        self.resets, self.episode, self.stale = self.resets + 1, episode, self.fault == "stale frame"
        index = {"unseeded": episode.index + self.resets, "one start": 0}.get(self.fault, episode.index)
        self.world.reset(replace(episode, index=index))
        if self.fault == "resets all":
            for other in self.shared:
                other.world.reset(other.episode)

    def act(self, action):
        self.stale = False
        signs = {"mirrored x": 0, "inverted yaw": 5, "inverted gripper": 6}
        action = action * np.where(np.arange(7) == signs.get(self.fault), -1, 1).astype(np.float32)
        if self.fault == "steps all":
            for other in self.shared:
                if other is not self:
                    other.world.act(action)
        success = self.world.act(action)
        if success and self.fault == "resets itself":
            self.world.reset(self.episode)
        return success

    def observe(self):
        if self.fault == "looking moves":
            self.world.act(np.array([0, 0, 0.1, 0, 0, 0, -1], np.float32))
        frames, state = self.world.observe()
        self.frames = frames = self.frames if self.stale and self.frames else frames
        if self.fault == "wxyz":
            state["eef_quat"] = np.roll(state["eef_quat"], 1)
        if self.fault == "millimetres":
            state["eef_pos"] = 1000 * state["eef_pos"]
        turn = {"upside down": lambda frame: frame[::-1], "float frames": lambda frame: frame / 255}.get(self.fault)
        return {role: turn(frame) if turn else frame for role, frame in frames.items()}, state

    def expert_action(self, imperfection):
        return self.world.expert_action(imperfection)


@dataclass
class FaultyConfig(TabletopConfig):
    fault: str = ""
    exempt: str = ""

    def make_world(self):
        return Faulty(super().make_world(), self.fault, vars(self).setdefault("worlds", []))

    def exemptions(self):
        return {self.exempt: "it says so"} if self.exempt else {}


def conform(*arguments):
    return vla_rl.conform(f"sim._target_={__name__}.FaultyConfig", "sim.workers=0", *arguments)


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("float frames", "shapes"),
        ("unseeded", "seeding"),
        ("one start", "seeding"),
        ("stale frame", "fresh_frame"),
        ("looking moves", "chunks"),
        ("resets all", "partial_reset"),
        ("steps all", "stepping_apart"),
        ("resets itself", "last_observation"),
        ("upside down", "upright_images"),
        ("mirrored x", "translation"),
        ("millimetres", "translation"),
        ("inverted yaw", "rotation"),
        ("wxyz", "rotation"),
        ("inverted gripper", "gripper"),
    ],
)
def test_a_planted_fault_fails_its_check(fault, check):
    with pytest.raises(RunError, match=f"\n{check}: "):
        conform(f"sim.fault={fault}")


def test_an_exemption_is_shown_and_spares_the_checks_that_rest_on_it():
    outcomes = conform("sim.fault=unseeded", "sim.exempt=seeding")
    assert outcomes["seeding"] == "not applicable: it says so" and outcomes["chunks"] == "not applicable: needs seeding"
    assert outcomes["fresh_frame"] == outcomes["last_observation"] == outcomes["translation"] == "passed"
    with pytest.raises(InputError, match="Did you mean 'seeding'"):
        conform("sim.exempt=seding")


def test_checks_of_what_a_simulator_does_not_declare_are_left_out():
    outcomes = vla_rl.conform("sim._target_=tests.toy_sims.LinesConfig", "sim.tensors=true", "sim.goal=9")
    passed = [name for name, outcome in outcomes.items() if outcome == "passed"]
    assert passed == ["shapes", "seeding", "fresh_frame", "chunks", "partial_reset", "last_observation"]
