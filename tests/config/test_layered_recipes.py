from dataclasses import dataclass

import pytest

from vla_rl.config.settings import load_settings
from vla_rl.contracts import InputError
from vla_rl.contracts.robot import RobotConfig
from vla_rl.training.settings import TrainSettings

LAB = """
defaults: [robot: franka_ros1]
robot:
  instruction: wipe
  cameras: {scene: /scene, wrist: {source: /wrist, upside_down: true}}
  safety: {box_low: [0.4, -0.1, 0.1], box_high: [0.6, 0.1, 0.3], max_force: 9}
  teleop: {device: gamepad}
"""


@dataclass
class Settings:
    robot: RobotConfig


@pytest.fixture
def recipe(tmp_path):
    def write(top, base=LAB):
        (tmp_path / "lab.yaml").write_text(base)
        (tmp_path / "top.yaml").write_text(top)
        return f"recipe={tmp_path / 'top.yaml'}"

    return write


def test_a_recipe_changes_only_what_it_states_of_the_one_beside_it(recipe):
    changes = "{safety: {max_force: 7}, teleop: {dead_zone: 0.2}, cameras.wrist.mirrored: true}"
    top = f"defaults: [recipe: lab.yaml]\nrobot: {changes}"
    robot = load_settings(Settings, [recipe(top)]).robot
    assert (robot.safety.max_force, robot.safety.box_low, robot.instruction) == (7, (0.4, -0.1, 0.1), "wipe")
    assert (robot.teleop.device, robot.teleop.dead_zone) == ("gamepad", 0.2)
    assert robot.cameras["wrist"] == {"source": "/wrist", "upside_down": True, "mirrored": True}


def test_an_argument_replaces_a_table_s_entry_with_all_that_a_recipe_set_in_it(recipe):
    top = recipe("defaults: [recipe: lab.yaml]\nrobot: {cameras.scene.source: /old, cameras.wrist.mirrored: true}")
    robot = load_settings(Settings, [top, "robot.cameras.scene=/new", "robot.cameras.wrist=null"]).robot
    assert {role: camera.source for role, camera in robot.sources().items()} == {"scene": "/new"}


def test_a_recipe_may_build_on_a_shipped_one(recipe):
    layered = load_settings(TrainSettings, [recipe("defaults: [recipe: rlpd_reach]\nseed: 5")])
    assert layered == load_settings(TrainSettings, ["recipe=rlpd_reach", "seed=5"])


@pytest.mark.parametrize(
    ("top", "base", "message"),
    [
        ("defaults: [recipe: lab.yaml]", "defaults: [recipe: top.yaml]", "builds on itself"),
        ("defaults: [recipe: gone.yaml]", LAB, "gone.yaml"),
        ("defaults: [recipe: lab.yaml, algo: grpo]", "defaults: [algo: ppo]", "has its own algo"),
        ("defaults: [recipe: lab.yaml]\nrobot: {virtual: false}", LAB + "  virtual: true", "must not drive a real arm"),
    ],
)
def test_layers_that_do_not_fit_are_refused(recipe, top, base, message):
    with pytest.raises(InputError, match=message):
        load_settings(Settings, [recipe(top, base)])
