"""The shipped mappings, against Isaac Lab's real tasks but without their remote assets."""

from dataclasses import replace

import pytest

import vla_rl
from tests.sims.isaac import inside
from vla_rl.contracts import InputError

pytestmark = [pytest.mark.isaac, pytest.mark.slow]

STAND_IN = (
    *("sim.presets=newton_mjwarp", "sim.renderer=newton"),
    "sim.overrides.scene.plane=null",
    "sim.overrides.scene.robot.spawn.variants=null",
    "sim.overrides.scene.robot.actuators.panda_finger2_passive={stiffness: 500, damping: 30}",  # it has no mimic joint
    "sim.overrides.scene.wrist_cam.prim_path=/World/envs/env_.*/Robot/panda_hand/wrist_cam",
    "sim.overrides.sim.gravity=[0,0,0]",  # no contacts are needed then, which take long to compile and to solve
    "sim.overrides.sim.physics.collision_cfg=null",
    "sim.overrides.sim.physics.solver_cfg={disable_contacts: true, use_mujoco_contacts: true, njmax: 16}",
    "sim.overrides.sim.physics.solver_cfg.cone=pyramidal",
)


@pytest.mark.parametrize(
    ("name", "success"), [("stack", ("cubes_stacked", {})), ("lift", ("lifted", {"height": 0.25}))]
)
def test_a_franka_mapping_agrees_with_the_installed_task(lab, settings, gantry, name, success):
    none = ["sim.overrides.num_rerenders_on_reset=0"] if name == "lift" else []  # Isaac Lab's default
    sim = settings(f"sim=isaac_{name}", *gantry[1:], *none)
    facts, spec = lab(inside.task_facts, sim), sim.spec()
    action = spec.action
    assert facts["actions"] == ["DifferentialInverseKinematicsActionCfg", "BinaryJointPositionActionCfg"]
    assert facts["fingers"] == [0.0]
    assert facts["arm"] == ("pose", True, action.metres_per_unit)
    assert action == replace(settings(*gantry).spec().action, metres_per_unit=0.5, rate_hz=action.rate_hz)
    assert action.rate_hz * facts["period"] == pytest.approx(1)
    assert facts["seconds"] == spec.tasks[0].max_steps / action.rate_hz == {"stack": 30, "lift": 5}[name]
    assert (sim.success, facts["success"]) == ("terminations/success", success)
    mounts = {role: facts["cameras"][path.removeprefix("scene/")] for role, path in sim.cameras.items()}
    assert "panda_hand" in mounts["wrist"] and "Robot" not in mounts["scene"]
    assert "image_rgb" not in facts["observations"]
    assert facts["rerenders"] == {"stack": 3, "lift": 1}[name]


@pytest.mark.parametrize("name", ["stack", "lift"])
def test_a_franka_mapping_conforms_on_stand_in_assets(lab, gantry, name):
    outcomes = lab(vla_rl.conform, f"sim=isaac_{name}", *gantry[1:], *STAND_IN, "sim.image_size=32", "sim.max_steps=12")
    assert {name for name, outcome in outcomes.items() if outcome != "passed"} == {"stepping_apart"}


def test_lifting_succeeds_at_the_height_of_the_lowest_goal(lab, settings, gantry):
    lab(inside.start, settings("sim=isaac_lift", *gantry[1:], *STAND_IN, "sim.image_size=32", "sim.slots=2"))
    lab(inside.reset, [0, 1], [0, 1])
    lab(inside.raise_cubes, [0.24, 0.27])
    step = lab(inside.step, [0, 1], [[[0.0] * 7]] * 2)
    lab(inside.stop)
    assert step.success.tolist() == step.terminated.tolist() == [False, True]


def test_a_franka_task_names_what_the_machine_lacks(lab, settings, gantry):
    sim = ("sim=isaac_stack", *gantry[1:])
    if not lab(inside.has_isaac_sim):
        with pytest.raises(InputError, match=r"need Isaac Sim.*isaaclab\[isaacsim\].*sim.renderer=newton"):
            lab(inside.open_and_close, settings(*sim))
    newton = (*sim, "sim.presets=newton_mjwarp", "sim.renderer=newton")
    with pytest.raises(InputError, match=r"sim.overrides.scene.wrist_cam=null"):
        lab(inside.open_and_close, settings(*newton))
    with pytest.raises(InputError, match=r"missing: .*default_ground_plane.usda"):
        lab(inside.open_and_close, settings(*newton, "sim.overrides.scene.wrist_cam=null", "sim.cameras.wrist=null"))
