"""The DROID preset, and real-time chunking of relative actions."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from tests.policies.pi0.scene import CPU, SPEC, load, observation
from vla_rl.contracts import ActionSpec
from vla_rl.policy import Memory, Overlap
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl_policies.pi0 import Pi0TinyConfig, Pi05TinyConfig

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

FRANKA = replace(
    SPEC,
    simulator="franka",
    state={"gripper_pos": 1, "eef_pos": 3, "joint_pos": 7},
    action=ActionSpec(8, "joint", mode="velocity", radians_per_unit=1, rate_hz=15, gripper_close=1, gripper_open=0),
)


def plan(policy, seen, overlaps=None):
    memories = [Memory(np.random.default_rng(row)) for row in range(len(seen))]
    return deploy(policy, FlowSDEConfig()).plan(seen, memories, overlaps)


@pytest.mark.parametrize("tiny", [Pi0TinyConfig, Pi05TinyConfig])
def test_the_droid_preset_reads_joints_then_gripper_and_gives_eight_numbers(tiny):
    policy, seen = tiny(conventions="droid").load(FRANKA, CPU), probe_observation(FRANKA, 1)
    assert plan(policy, seen).shape == (1, 10, 8)
    np.testing.assert_array_equal(policy.encode(seen).anchor, np.c_[seen.state["joint_pos"], seen.state["gripper_pos"]])


def test_lerobots_weights_beside_openpis_droid_statistics_load_with_the_manuals_settings(upstream, tmp_path):
    converted = upstream.write(tmp_path / "lerobot", "pi05", image_resolution=(224, 224))
    (folder := tmp_path / "droid").mkdir()
    for name in ("model.safetensors", "vla_rl_sizes.json"):
        shutil.copy(converted / name, folder)
    middle = np.r_[np.arange(1, 9) / 10, np.zeros(24)]
    spread = 1e-3 * (middle > 0)
    columns = {"mean": middle, "std": spread, "q01": middle - spread, "q99": middle + spread}
    statistics = {name: column.tolist() for name, column in columns.items()}
    (folder / "norm_stats.json").write_text(json.dumps({"norm_stats": {"state": statistics, "actions": statistics}}))
    training = {"openpi_relative": [], "openpi_horizon": 15, "openpi_state_in_prompt": True}
    tokenizer = str(converted / "tokenizer")
    policy = load(folder, FRANKA, kind="pi05", conventions="droid", chunk=8, tokenizer=tokenizer, **training)
    np.testing.assert_allclose(plan(policy, probe_observation(FRANKA, 1))[0], [middle[:8]] * 15, atol=0.02)


def test_an_overlap_of_relative_actions_is_measured_from_the_new_state(upstream, tmp_path):
    """The arm has moved by 2, which would shift a free plan as far."""
    policy, seen = load(upstream.write(tmp_path, use_relative_actions=True), denoising_steps=10), observation(1)
    moved = replace(seen, state={**seen.state, "eef_pos": seen.state["eef_pos"] + 2})
    earlier = plan(policy, seen)
    assert np.abs(plan(policy, moved) - earlier)[:, :4, :3].mean() > 1
    guided = plan(policy, moved, [Overlap(each, 4) for each in earlier])
    assert np.abs(guided - earlier)[:, :4, :3].mean() < 0.2
