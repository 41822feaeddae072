import numpy as np
import pytest

from tests.sims.tabletop_warp.twins import REST, SLOTS, Twins
from vla_rl_sims.tabletop.scene import plain_model
from vla_rl_sims.tabletop.suites import SUITES

pytestmark = [pytest.mark.warp, pytest.mark.slow]
CAMERAS, STATE = ("scene", "wrist"), ("eef_pos", "eef_quat", "finger_pos", "joint_pos")


@pytest.mark.parametrize(
    ("suite", "settings"),
    [
        ("pick_place", {}),
        ("insert", {"randomise": ["colours", "lights", "camera"], "shift": "layout"}),
        ("stack", {"shift": "vision", "image_size": 45}),
    ],
    ids=str,
)
def test_equal_states_give_equal_frames_state_and_landmarks(device, suite, settings):
    twins, rng = Twins(device, suite, **settings), np.random.default_rng(0)
    for time in range(16):
        ours, theirs = twins.observe()
        for role in CAMERAS:
            wrong = (np.abs(ours[role].astype(int) - theirs[role]).max(axis=-1) > 1).sum(axis=(1, 2))
            assert wrong.max() <= 3, "a ray may graze an edge"
        for name in STATE:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-5)
        landmarks = np.stack([world.landmarks() for world in twins.worlds])
        assert twins.batch.landmarks(range(SLOTS))[..., :3] == pytest.approx(landmarks[..., :3], abs=1e-6)
        if time == 0:
            assert twins.batch.expert_actions(range(SLOTS), 1.0) == pytest.approx(twins.expert(1.0), abs=1e-3)
        wild = rng.uniform(-0.2, 1, (SLOTS, 7)).astype(np.float32)  # turns the wrist camera to the horizon
        twins.act(twins.expert() if time < 8 else wild)
        twins.align()


def test_the_kernel_draws_every_kind_of_geom_in_the_scenes(beside_the_trainer):
    from vla_rl_sims.rendering.raycaster import BOX, CAPSULE, CYLINDER, PLANE

    assert {kind for suite in SUITES for kind in plain_model(suite).geom_type.tolist()} <= {
        BOX,
        CAPSULE,
        CYLINDER,
        PLANE,
    }


def test_noise_is_as_large_as_tabletops_and_new_after_each_action_but_not_after_a_look(device):
    noisy, clean = Twins(device, randomise="noise"), Twins(device)
    noises = []
    for _ in range(2):
        (ours, theirs), true = noisy.observe(), clean.observe()[0]
        assert all(np.array_equal(values, ours[name]) for name, values in noisy.observe()[0].items())
        for name in STATE:
            assert ours[name] == pytest.approx(theirs[name], abs=2e-4)
        for role in CAMERAS:
            noise, expected = ((each[role].astype(int) - true[role]).reshape(SLOTS, -1) for each in (ours, theirs))
            assert noise.std(axis=1) == pytest.approx(expected.std(axis=1), rel=0.05, abs=0.05)
            assert np.abs(noise.mean(axis=1)).max() < 0.3
            noises += list(noise[noise.std(axis=1) > 2])
        noisy.act(REST), clean.act(REST)
    assert np.abs(np.corrcoef(noises) - np.eye(len(noises))).max() < 0.05


def test_frames_are_tensors_on_the_device_in_the_order_asked_for(device):
    import torch

    batch = Twins(device).batch
    everyone, some = batch.observe(range(SLOTS))[0]["scene"], batch.observe([5, 2])[0]["scene"]
    assert isinstance(some, torch.Tensor) and some.device.type == device
    assert torch.equal(some, everyone[[5, 2]]) and not torch.equal(some[0], some[1])


def test_a_film_shows_the_slots_own_scene(device):
    twins = Twins(device, randomise="colours")
    for _ in range(3):
        twins.act(twins.expert())
    assert (np.abs(twins.batch.picture(2).astype(int) - twins.worlds[2].picture()) > 8).mean() < 0.002
