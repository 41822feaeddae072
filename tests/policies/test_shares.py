"""The share of a delta that an arm moves: measuring it, and its way from training to whoever loads the policy."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import vla_rl
from tests.robot.lockstep import robot_config
from tests.serving.served import served
from vla_rl.algorithms.off_policy.loader import OffPolicyResultConfig
from vla_rl.contracts import ActionSpec, Conventions, EnvSpec, Episode, InputError, Observation, Task, World
from vla_rl.contracts.conventions import DROID_DELTAS, DROID_VELOCITIES
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.reading import read_demonstrations
from vla_rl.envs.local import LocalEnv
from vla_rl.policy.conventions import DROID, KNOWN, LIBERO, load_conventions
from vla_rl.policy.shares import probe_shares, with_shares
from vla_rl.policy.trained_in import TRAINED_IN, as_trained, write_trained_in
from vla_rl.runs.hashes import hash_policy
from vla_rl.runs.recording import open_recording
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.training.preflight import measured_spec
from vla_rl_policies.mini import MiniConfig
from vla_rl_policies.remote import RemoteConfig
from vla_rl_sims.tabletop import TabletopConfig

CPU, REHEARSAL = torch.device("cpu"), Path(__file__).parents[2] / "benchmarks" / "rehearsal_policy"
ACTION, TASKS = ActionSpec(rate_hz=10.0), (Task(0, "move", "move", 60),)
ARM = EnvSpec("arm", "arm", TASKS, {}, {"eef_pos": 3, "eef_quat": 4, "joint_pos": 7}, ACTION, group="robot")


def trajectories(share, delay=0, lag=0.0, floor=-np.inf, idle=0, size=0.3, noise=2e-4, count=6):
    """An arm that follows the sum of `share` times each delta, `delay` steps late and through a low-pass filter."""
    rng, found = np.random.default_rng(0), []
    for _ in range(count):
        actions, goal, positions = np.zeros((60 + idle, 7)), np.zeros(3), [np.zeros(3)]
        for time in range(60):
            actions[time, :3] = 0.8 * actions[time - 1, :3] + size * 0.6 * rng.normal(size=3) - [0, 0, 0.05]
        for time in range(len(actions)):
            if time >= delay:
                goal = goal + share * 0.05 * actions[time - delay, :3].clip(-1, 1)
            goal[2] = max(goal[2], floor)
            positions.append(lag * positions[-1] + (1 - lag) * goal)
        found.append(({"eef_pos": np.array(positions) + rng.normal(0, noise, (len(positions), 3))}, actions))
    return found


@pytest.mark.parametrize("share", [0.25, 1.0])
@pytest.mark.parametrize(
    "trouble",
    [{}, {"delay": 3}, {"lag": 0.6, "delay": 1}, {"floor": 0.0}, {"idle": 300}, {"size": 1.5}],
    ids=["plain", "delay", "lag", "contact", "idle", "clipping"],
)
def test_the_share_is_all_the_motion_that_a_delta_gives_in_the_end(share, trouble):
    spec = replace(ARM, state={"eef_pos": 3})
    assert with_shares(spec, trajectories(share, **trouble)).share == pytest.approx(share, rel=0.04)


@pytest.mark.parametrize("case", [{"share": 0.0}, {"share": 0.5, "noise": 0.05}, {"share": -1.0}, {"share": 30.0}])
def test_motion_that_the_actions_do_not_explain_gives_no_share(case):
    assert with_shares(replace(ARM, state={"eef_pos": 3}), trajectories(**case)).share is None


def test_rotations_and_joints_have_their_own_shares_and_targets_have_none():
    actions = np.random.default_rng(0).uniform(-0.5, 0.5, (200, 8))
    facing = [Rotation.from_quat([1, 0, 0, 0])]
    for turn in actions[:, 3:6]:
        facing.append(Rotation.from_rotvec(0.3 * 0.5 * turn) * facing[-1])
    signs = np.random.default_rng(1).choice([-1, 1], (201, 1))
    turning = {"eef_pos": np.zeros((201, 3)), "eef_quat": signs * Rotation.concatenate(facing).as_quat()}
    found = with_shares(ARM, [(turning, actions[:, :7])])
    assert (found.share, found.rotation_share) == (None, 0.3)

    moving = [({"joint_pos": np.cumsum(np.r_[np.zeros((1, 7)), 0.45 * 0.2 * actions[:, :7]], axis=0)}, actions)]
    kinds = DROID_DELTAS, DROID_VELOCITIES, replace(DROID_DELTAS, mode="absolute")
    assert [with_shares(replace(ARM, action=each), moving).share for each in kinds] == [0.45, 0.45, None]


def recorded(folder, share):
    spec = replace(ARM, state={"eef_pos": 3})
    for index, (state, actions) in enumerate(trajectories(share, lag=0.5)):
        seen, start = Observation({}, state, ("move",) * 61), Episode("arm", 0, "train", index)
        played = Demonstration.in_memory("", seen, actions.clip(-1, 1), episode=start, success=True)
        open_recording(folder, spec).add(played)
    return str(folder)


@pytest.mark.slow
def test_sft_stores_the_share_of_its_recording_and_notes_mixed_dynamics(tmp_path):
    slow, fast = recorded(tmp_path / "slow", 0.4), recorded(tmp_path / "fast", 1.0)
    vla_rl.sft("policy=mini_blind", f"data.path={slow}", "sft.steps=1", "sft.batch_size=4", f"run.dir={tmp_path}/run")
    loaded = MiniConfig(path=f"{tmp_path}/run/policy").load(replace(ARM, state={"eef_pos": 3}), CPU).conventions
    assert loaded.share == pytest.approx(0.4, rel=0.04) and loaded.state_frame == "base"
    (note,) = read_demonstrations(DataConfig(path=[slow, fast]), to_imitate=True).notes
    assert "mixes dynamics" in note and slow in note and fast in note


class Sluggish(World):
    def reset(self, episode):
        self.position = self.speed = np.zeros(3)

    def act(self, action):
        self.speed = 0.5 * self.speed + 0.5 * 0.6 * 0.05 * action[:3]
        self.position = self.position + self.speed
        return False

    def observe(self):
        return {}, {"eef_pos": self.position}


def test_a_simulator_that_is_not_known_is_measured():
    with LocalEnv(Sluggish, replace(ARM, state={"eef_pos": 3}, group="sim"), 1) as env:
        assert measured_spec(TabletopConfig(), env).share == pytest.approx(0.6, rel=0.01)


@pytest.mark.slow
def test_the_tabletops_known_shares_are_those_that_it_shows():
    sim = TabletopConfig(image_size=16, randomise=True)
    with LocalEnv(sim.make_world, sim.spec(), 1) as env:
        found = probe_shares(env)
    assert found.share == pytest.approx(KNOWN["tabletop"]["share"], rel=0.06)
    assert found.rotation_share == pytest.approx(KNOWN["tabletop"]["rotation_share"], rel=0.06)


def trained(conventions):
    return conventions.state_frame, conventions.share, conventions.rotation_share


@pytest.mark.parametrize("path", [None, str(REHEARSAL)])
def test_a_checkpoint_that_stores_no_share_gets_its_simulators(path):
    assert "share" not in (REHEARSAL / TRAINED_IN).read_text()
    assert trained(MiniConfig(path=path).load(TabletopConfig().spec(), CPU).conventions) == ("base", 0.88, 1.0)


@pytest.fixture
def retrained(tmp_path):
    shutil.copytree(REHEARSAL, folder := tmp_path / "policy")
    write_trained_in(folder, replace(TabletopConfig().spec(), share=0.5, rotation_share=0.7))
    return str(folder)


def test_a_share_changes_neither_equality_nor_a_policys_hash(retrained):
    first, second = (MiniConfig(path=path).load(TabletopConfig().spec(), CPU) for path in (str(REHEARSAL), retrained))
    assert trained(second.conventions) == ("base", 0.5, 0.7)
    assert first.conventions == second.conventions and hash_policy(first) == hash_policy(second)


def test_the_shares_pass_through_a_server_and_an_export(retrained, tmp_path):
    spec = TabletopConfig().spec()
    with served(deploy(MiniConfig(path=retrained).load(spec, CPU), FlowSDEConfig()), spec) as url:
        assert trained(RemoteConfig(url=url).load(spec, CPU).conventions) == ("base", 0.5, 0.7)
    exported = vla_rl.export(f"policy.path={retrained}", f"run.dir={tmp_path}/export")
    assert trained(MiniConfig(path=str(exported)).load(spec, CPU).conventions) == ("base", 0.5, 0.7)


def test_a_file_goes_before_the_checkpoint_and_a_preset_after_it(retrained, tmp_path):
    (file := tmp_path / "mine.json").write_text(json.dumps(LIBERO.to_dict() | {"share": 0.3}))
    assert trained(as_trained(load_conventions(str(file)), retrained, stated=True)) == ("base", 0.3, 0.7)
    assert trained(as_trained(LIBERO, retrained)) == ("base", 0.5, 0.7)
    assert trained(as_trained(LIBERO, str(tmp_path))) == ("world", 0.25, 0.25)


def test_droids_numbers_fit_its_own_law_and_velocities_and_no_other_deltas():
    state, cameras = {"joint_pos": 7, "gripper_pos": 1}, dict.fromkeys(DROID.cameras, (8, 8))
    robot = replace(ARM, state=state, cameras=cameras, action=DROID_DELTAS)
    for action in (DROID_DELTAS, DROID_VELOCITIES):
        assert DROID.conversion(replace(robot, action=action))(np.ones(8)).tolist() == [1] * 8
    with pytest.raises(InputError, match="mode is velocity"):
        DROID.conversion(replace(robot, action=replace(DROID_DELTAS, radians_per_unit=0.3)))
    assert Conventions(DROID_VELOCITIES).share * 0.2 * 15 == pytest.approx(1), "without DROID's share: 1 rad/s"


@pytest.mark.parametrize("values", [{"share": 0}, {"rotation_share": 9}, {"share": "half"}, {"state_frame": "table"}])
def test_a_file_with_a_senseless_share_or_frame_is_refused(tmp_path, values):
    (file := tmp_path / "mine.json").write_text(json.dumps(LIBERO.to_dict() | values))
    with pytest.raises(InputError, match=next(iter(values))):
        load_conventions(str(file))


@pytest.mark.slow
def test_a_residual_that_was_trained_on_a_robot_keeps_the_share_of_its_base(retrained, tmp_path):
    robot = "robot=virtual", "robot.scene.clock=simulated", "robot.tasks=0", "robot.max_steps=2"
    quick = "algo=residual", "algo.iterations=1", "algo.episodes=1", "eval.episodes=1", "eval.videos=0"
    result = vla_rl.train(*robot, *quick, f"policy.path={retrained}", f"run.dir={tmp_path}/run").dir / "policy"
    for config in (OffPolicyResultConfig(path=str(result)), MiniConfig(path=str(result / "base"))):
        assert trained(config.load(robot_config(*robot).spec(), CPU).conventions) == ("base", 0.5, 0.7)
