"""openpi's PyTorch checkpoints, in and out."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_model, save_file

from tests.policies.pi0.raw import raw_observation
from tests.policies.pi0.scene import (
    CONFIGS,
    CPU,
    SPEC,
    TABLETOP,
    act,
    edit_json,
    edit_tensors,
    load,
    noise,
    observation,
    saved,
    train_a_little,
)
from tests.policies.robots import joints, motions, robot, round_trip
from vla_rl.contracts import InputError
from vla_rl.policy import Motion
from vla_rl.policy.conventions import LIBERO
from vla_rl.policy.folder import policy_kind

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]

PROMPTS = (" open_the\ndrawer ", "put the black bowl on the plate", "push the plate")
RLINF = "physical-intelligence/libero/norm_stats.json"


@pytest.fixture(scope="module")
def openpi():
    from tests.policies.pi0 import openpi_reference

    return openpi_reference


@pytest.fixture(scope="module")
def networks(upstream, tmp_path_factory):
    return {kind: upstream.write(tmp_path_factory.mktemp(kind), kind, image_resolution=(224, 224)) for kind in CONFIGS}


@pytest.fixture
def make(openpi, networks, tmp_path):
    """Write an openpi checkpoint. Returns it and a function that loads it."""

    def write(kind="pi0", relative=False, padded=False, **layout):
        folder = openpi.write(tmp_path / "openpi", networks[kind], openpi.norm_stats(relative, padded), **layout)
        usual = {"kind": kind, "tokenizer": str(networks[kind] / "tokenizer")}
        return folder, lambda spec=SPEC, **settings: load(folder, spec, **usual | settings)

    return write


def refused(message):
    return pytest.raises(InputError, match=message)


@pytest.mark.parametrize(
    ("kind", "relative", "padded", "layout", "settings", "horizon"),
    [
        pytest.param("pi0", True, True, {"place": RLINF}, {}, 50, id="RLinf's pi0, with padded statistics"),
        pytest.param("pi0", False, False, {"horizon": 8}, {}, 8, id="a converted pi0 without the extra transform"),
        pytest.param("pi05", False, False, {}, {}, 10, id="pi05_libero from the PyTorch trainer"),
        pytest.param("pi05", True, True, {}, {"openpi_state_in_prompt": True, "openpi_horizon": 6}, 6, id="a state"),
    ],
)
def test_actions_equal_those_of_openpis_transforms(
    openpi, networks, make, kind, relative, padded, layout, settings, horizon
):
    folder, open_it = make(kind, relative, padded, **layout)
    policy = open_it(**settings)
    assert (policy_kind(folder), policy.horizon, policy.chunk, policy.denoising_steps) == (kind, horizon, 5, 10)
    # One camera is shrunk and the other enlarged, and both are padded by an odd number of pixels.
    random, raw = np.random.default_rng(0), raw_observation()
    raw["agentview_image"] = random.integers(0, 256, (3, 242, 320, 3), dtype=np.uint8)
    raw["robot0_eye_in_hand_image"] = random.integers(0, 256, (3, 64, 41, 3), dtype=np.uint8)
    images = {"scene": raw["agentview_image"][:, ::-1], "wrist": raw["robot0_eye_in_hand_image"][:, ::-1]}
    ours = act(policy, replace(observation(), images=images, instructions=PROMPTS)).numpy()

    flags = (kind == "pi05", relative, "openpi_state_in_prompt" in settings)
    theirs = openpi.act(networks[kind], openpi.norm_stats(relative, padded), raw, PROMPTS, noise(policy), *flags)
    np.testing.assert_allclose(ours, theirs, atol=2e-5)
    if not relative:
        np.testing.assert_allclose(ours[..., 4], theirs[..., 4], atol=1e-9)


def test_each_assumption_is_stated_until_it_is_confirmed_and_travels_with_the_weights(make, tmp_path):
    _, open_it = make("pi05", relative=True)
    conventions, training = open_it().caveats
    assert "policy.conventions=libero" in conventions
    assert "openpi_horizon=10 policy.openpi_relative=[0,1,2,3,4,5] policy.openpi_state_in_prompt=false." in training
    folder = saved(open_it(conventions="libero", openpi_horizon=7), tmp_path / "saved")
    reloaded = load(folder, kind="pi05")
    assert reloaded.horizon == 7
    assert reloaded.caveats == (training.replace("policy.openpi_horizon=10 ", ""),)
    assert load(folder, kind="pi05", openpi_relative=[0], openpi_state_in_prompt=True).caveats == ()


def test_an_unusual_horizon_in_config_json_and_openpis_lora_are_caveats(make):
    folder, open_it = make(horizon=10)
    with edit_json(folder / "config.json") as config:
        config["paligemma_variant"] = "gemma_2b_lora"
    horizon, lora = open_it(conventions="libero", openpi_relative=[]).caveats
    assert "policy.openpi_horizon=10." in horizon and "LoRA" in lora


def test_off_libero_nothing_is_assumed(make, tmp_path):
    _, open_it = make("pi05", horizon=15)
    with refused(r"policy\.conventions=FILE"):
        open_it(TABLETOP)
    robot = replace(LIBERO, action=TABLETOP.action).to_dict()
    robot["cameras"] = {"scene": {"key": "base_0_rgb"}, "wrist": {"key": "right_wrist_0_rgb"}}
    (tmp_path / "robot.json").write_text(json.dumps(robot))
    given = {"conventions": str(tmp_path / "robot.json")}
    with refused(r"Give policy\.openpi_relative=, policy\.openpi_state_in_prompt= from"):
        open_it(TABLETOP, **given)
    given |= {"openpi_relative": [], "openpi_state_in_prompt": True}
    policy = open_it(TABLETOP, **given)
    assert (policy.horizon, policy.caveats) == (15, ())
    with edit_json(tmp_path / "robot.json") as robot:
        robot["cameras"]["wrist"]["key"] = "hand"
    with refused(r"hand, but .* has observation\.images\.base_0_rgb"):
        open_it(TABLETOP, **given)


def test_an_export_has_openpis_layout_and_gives_our_actions_through_its_transforms(openpi, networks, make, tmp_path):
    source, open_it = make("pi05", relative=True, padded=True, place=RLINF)
    policy = train_a_little(open_it(train="lora"))
    folder = saved(policy, tmp_path / "export", "export")
    for place in (RLINF, f"assets/{RLINF}"):
        assert json.loads((folder / place).read_text()) == json.loads((source / RLINF).read_text())
    assert json.loads((folder / "config.json").read_text())["action_horizon"] == 10
    torch.testing.assert_close(act(load(folder, kind="pi05")), act(policy), atol=2e-5, rtol=0)

    model = openpi.skeleton(networks["pi05"])
    load_model(model, folder / "model.safetensors")  # openpi's call, which is strict
    ported = shutil.copytree(networks["pi05"], tmp_path / "ported")
    weights = {f"model.{key.replace('vision_model.', '')}": value.clone() for key, value in model.state_dict().items()}
    save_file(weights, ported / "model.safetensors")
    inputs = (openpi.norm_stats(True, True), raw_observation(), observation().instructions, noise(policy))
    np.testing.assert_allclose(act(policy), openpi.act(ported, *inputs, True, True, False), atol=2e-5)


def test_a_base_model_takes_the_demonstrations_statistics_and_writes_them_for_openpi(openpi, networks, make, tmp_path):
    folder, open_it = make("pi05", place="assets/trossen/norm_stats.json")
    (folder / "assets/droid").mkdir()
    (folder / "assets/droid/norm_stats.json").write_text(json.dumps({"norm_stats": openpi.norm_stats(True, False)}))
    with refused(r"several robots.*policy\.openpi_statistics= one of: assets/droid/norm_stats\.json, assets/trossen"):
        open_it()
    assert "[0,1,2,3,4,5]" in open_it(openpi_statistics="assets/droid").caveats[1]
    with refused(r"no statistics at assets/ur5"):
        open_it(openpi_statistics="assets/ur5")
    with refused(r"no norm_stats\.json.*assets/.*vla-rl sft"):
        open_it(openpi_statistics="none")

    actions = np.random.default_rng(0).normal(0.2, 0.1, (20, 3, 7)).astype(np.float32)
    config = CONFIGS["pi05"](str(folder), tokenizer=str(networks["pi05"] / "tokenizer"), openpi_statistics="none")
    shown = [Motion(observation(seed), each, LIBERO) for seed, each in enumerate(actions)]
    policy = config.load_for_sft(TABLETOP, CPU, shown)
    tuned = saved(policy, tmp_path / "tuned", "export")
    written = json.loads((tuned / "assets/vla_rl/norm_stats.json").read_text())["norm_stats"]
    np.testing.assert_allclose(written["actions"]["q99"], np.quantile(actions, 0.99, axis=(0, 1)), atol=2e-6)
    inputs = (written, raw_observation(), observation().instructions, noise(policy))
    np.testing.assert_allclose(act(policy), openpi.act(networks["pi05"], *inputs, True, False, True), atol=2e-5)
    assert load(tuned, TABLETOP, kind="pi05").caveats == ()


def test_sft_measures_again_in_the_same_file_and_moves_to_a_robot_of_up_to_three_cameras(networks, make, tmp_path):
    folder, _ = make("pi0", place=RLINF)
    config = CONFIGS["pi0"](str(folder), tokenizer=str(networks["pi0"] / "tokenizer"))
    shifted = np.random.default_rng(0).normal([40, 0, 0, 0, 0, 0, 0], 0.1, (3, 7)).astype(np.float32)
    tuned = saved(config.load_for_sft(SPEC, CPU, [Motion(observation(), shifted)]), tmp_path / "tuned")
    written = json.loads((tuned / RLINF).read_text())["norm_stats"]
    assert written["actions"]["mean"][0] == pytest.approx(shifted[:, 0].mean())

    cameras = dict.fromkeys(("side", "wrist", "scene"), (16, 16))
    spec, taught = robot(joints(34), cameras=cameras), np.random.default_rng(0).uniform(100, 200, (50, 34))
    with refused(r"policy\.new_robot=true"):
        CONFIGS["pi0"](str(tuned)).load_for_sft(spec, CPU, motions(spec, taught))
    config = CONFIGS["pi0"](str(tuned), new_robot=True)
    moved = saved(config.load_for_sft(spec, CPU, motions(spec, taught)), tmp_path / "moved", "export")
    policy = load(moved, spec)
    assert [camera.key.split(".")[-1][:5] for camera in policy.conventions.cameras.values()] == [
        "right",
        "left_",
        "base_",
    ]
    np.testing.assert_allclose(round_trip(policy, spec, taught)[1], taught, rtol=1e-5)
    assert "action_dim=34" in " ".join(CONFIGS["pi0"](str(moved)).export_caveats(spec))
    spec = replace(spec, cameras=cameras | {"top": (16, 16)})
    with refused("side, wrist, scene, top, and this model holds at most 3"):
        config.load_for_sft(spec, CPU, motions(spec, taught))


@pytest.mark.parametrize(
    ("feature", "change", "message"),
    [
        ("actions", {"q99": None}, r"lacks actions\.q99"),
        ("state", {"std": [1.0]}, r"lacks state\.std"),
        ("actions", dict.fromkeys(("mean", "std", "q01", "q99"), [0.5] * 14 + [0] * 18), "14 coordinates of `actions`"),
        ("state", dict.fromkeys(("mean", "std", "q01", "q99"), [0.5] * 7 + [0] * 25), "7 coordinates of `state`"),
        ("state", {"q01": [float("nan")] * 8}, r"state\.q01.*8 finite numbers"),
    ],
)
def test_unusable_statistics_are_refused(openpi, make, feature, change, message):
    folder, open_it = make("pi05")
    with edit_json(folder / openpi.STATISTICS) as values:
        values["norm_stats"][feature].update(change)
    with refused(message):
        open_it()


def test_wrong_settings_a_stray_tensor_and_the_gated_tokenizer_are_refused(make):
    folder, open_it = make()
    with refused(r"policy\.openpi_relative.*from 0 to 6"):
        open_it(openpi_relative=[7])
    with refused(r"gated.*policy\.tokenizer="):
        open_it(tokenizer=None)
    with edit_tensors(folder / "model.safetensors") as tensors:
        tensors["stray_head.mlp.0.weight"] = torch.zeros(1)
    with refused(r"1 unused.*stray_head"):
        open_it()


@pytest.mark.parametrize("given", ["", "params"])
def test_a_jax_checkpoint_is_refused_with_the_conversion(openpi, tmp_path, given):
    for file in ("params/_METADATA", "params/manifest.ocdbt", openpi.STATISTICS):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    command = r"uv run examples/convert_jax_model_to_pytorch\.py --checkpoint_dir \w+ --config_name \w+ --output_path"
    with refused(rf"JAX.*{command}.*'pi05' in its path.*assets"):
        load(tmp_path / given)


def test_other_weights_without_a_config_are_not_taken_for_openpis(tmp_path):
    save_file({"state_proj.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    with refused("is not a checkpoint"):
        policy_kind(tmp_path)
