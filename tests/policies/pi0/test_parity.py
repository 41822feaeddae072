"""Our inputs and actions against LeRobot's."""

import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.policies.pi0.raw import INSTRUCTIONS, raw_observation
from tests.policies.pi0.scene import act, load, noise, observation
from tests.toys import rngs
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.folder import policy_kind
from vla_rl.sampling import FlowSDEConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

BASE_CAMERAS = [f"observation.images.{name}_0_rgb" for name in ("left_wrist", "right_wrist", "base")]
CHECKPOINTS = {
    "mean and std, an empty camera": {"empty_cameras": 1},
    "quantiles": {"mode": "QUANTILES"},
    "min and max": {"mode": "MIN_MAX"},
    "relative actions": {
        "use_relative_actions": True,
        "action_feature_names": ["x", "y", "z", "rx", "ry", "rz", "gripper"],
    },
    "pi05, an empty camera": {"kind": "pi05", "empty_cameras": 1},
    "pi05, mean and std, relative actions": {"kind": "pi05", "mode": "MEAN_STD", "use_relative_actions": True},
    "renamed cameras in another order, the middle one masked": {
        "cameras": BASE_CAMERAS,
        "rename_map": {
            "observation.images.image": BASE_CAMERAS[2],
            "observation.images.image2": BASE_CAMERAS[0],
        },
    },
}


@pytest.fixture(scope="module", params=CHECKPOINTS)
def variant(request, upstream, tmp_path_factory):
    folder = upstream.write(tmp_path_factory.mktemp("variant"), **CHECKPOINTS[request.param])
    return folder, load(folder, kind=policy_kind(folder))


def test_actions_equal_lerobots_under_equal_noise(upstream, variant):
    folder, policy = variant
    torch.testing.assert_close(act(policy), upstream.act(folder, noise(policy)), atol=1e-5, rtol=0)


def test_the_sampler_that_evaluates_gives_lerobots_actions(upstream, either, kind):
    policy, rows = load(either, kind=kind), len(INSTRUCTIONS)
    drawn = np.stack([rng.standard_normal((policy.horizon, policy.width), dtype=np.float32) for rng in rngs(rows)])
    context = policy.encode(observation())
    ours = policy.to_env(FlowSDEConfig().build(policy).act(context, rngs(rows)), context)
    torch.testing.assert_close(ours, upstream.act(either, torch.from_numpy(drawn)), atol=1e-5, rtol=0)


def test_from_env_inverts_to_env(variant):
    _, policy = variant
    context, actions = policy.encode(observation()), noise(policy)
    actions[..., 7:] = 0
    executed = policy.to_env(actions, context)
    assert (executed - actions[..., :7]).abs().max() > 0.1
    torch.testing.assert_close(policy.from_env(executed, context), actions, atol=1e-5, rtol=0)


def test_the_comparison_would_notice_any_input_going_astray(either, kind):
    policy = load(either, kind=kind)
    seen, other = observation(), observation(seed=1)
    changes = [replace(seen, state=other.state), replace(seen, instructions=INSTRUCTIONS[::-1])]
    for role, frames in seen.images.items():
        changes.append(replace(seen, images={**seen.images, role: frames[:, :, ::-1]}))
    for changed in changes:
        assert (act(policy, changed) - act(policy, seen)).abs().max() > 1e-3


def test_relative_actions_start_from_their_own_observation_not_the_latest(upstream, tmp_path):
    policy = load(upstream.write(tmp_path, **CHECKPOINTS["relative actions"]))
    first, second = policy.encode(observation(0)), policy.encode(observation(1))
    shift = policy.to_env(noise(policy), first) - policy.to_env(noise(policy), second)
    moved = torch.from_numpy(observation(0).state["eef_pos"] - observation(1).state["eef_pos"]).float()
    torch.testing.assert_close(shift[..., :3], moved[:, None].expand(-1, policy.horizon, -1))
    assert not shift[..., 6].any()


def test_a_bfloat16_checkpoint_keeps_the_rotary_frequencies_it_was_trained_with(upstream, tmp_path):
    folder = upstream.write(tmp_path, dtype=torch.bfloat16)
    with upstream.shrunken():
        theirs = upstream.modeling_pi0.PI0Policy.from_pretrained(folder)
    ours = load(folder, precision="float32")
    frequencies = {name: buffer for name, buffer in theirs.named_buffers() if name.endswith(".inv_freq")}
    assert len(frequencies) == 2
    for name, expected in frequencies.items():
        assert torch.equal(ours.network.get_buffer(name).float(), expected.float())
    torch.testing.assert_close(act(ours), upstream.act(folder, noise(ours)), atol=0.05, rtol=0)


@pytest.fixture
def lerobot_libero(monkeypatch):
    """LeRobot's LIBERO module. Importing LIBERO itself would prompt, and no scene is needed."""
    for name in ("libero", "libero.libero", "libero.libero.envs"):
        monkeypatch.setitem(sys.modules, name, Mock())
    monkeypatch.delitem(sys.modules, "lerobot.sim.integrations.libero", raising=False)
    return SimpleNamespace(**runpy.run_module("lerobot.sim.integrations.libero"))


@pytest.mark.parametrize("route", ["processor step", "canonical observation"])
def test_the_input_equals_that_of_lerobots_libero_pipeline(lerobot_libero, route):
    from lerobot.envs.utils import prepare_canonical_observation, preprocess_observation
    from lerobot.processor import LiberoProcessorStep

    from benchmarks.pi0_stand_ins import lerobot_inputs

    suite = Mock(**{"get_task.return_value": Mock(problem_folder="", bddl_file="")})
    lerobot_libero.get_libero_path.return_value = ""
    env = lerobot_libero.LiberoEnv(suite, 0, "libero_goal", obs_type="pixels_agent_pos", init_states=False)
    env._env = SimpleNamespace(robots=[SimpleNamespace(controller=SimpleNamespace(ee_ori_mat=np.eye(3)))])
    ours = lerobot_inputs(observation(), LIBERO)
    assert ours.pop("task") == list(INSTRUCTIONS)

    for row in range(len(INSTRUCTIONS)):
        raw = {key: values[row] for key, values in raw_observation().items()}
        if route == "processor step":
            formatted = env._format_raw_obs({key: values[None] for key, values in raw.items()})
            theirs = LiberoProcessorStep().observation(preprocess_observation(formatted))
        else:
            canonical = lerobot_libero.canonical_observation(env._format_raw_obs(raw))
            theirs = prepare_canonical_observation({key: v[None].copy() for key, v in canonical.items()})
        assert ours.keys() == theirs.keys()
        for key, expected in theirs.items():
            # LeRobot finds the rotation vector in float32, and we round it from float64.
            tolerance = 1e-6 if key == "observation.state" else 0
            torch.testing.assert_close(ours[key][row], expected[0], atol=tolerance, rtol=0)
