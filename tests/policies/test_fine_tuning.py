"""What `sft` makes of a checkpoint whose statistics, sizes or inputs are not those of the demonstrations."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import vla_rl
from tests.policies.robots import (
    CPU,
    STARTS,
    PuppetConfig,
    assert_same_actions,
    families,
    joints,
    motions,
    random_script,
    robot,
    round_trip,
    saved,
)
from vla_rl.algorithms.sft import draw_noise, imitation_errors
from vla_rl.contracts import ActionSpec, Camera, Conventions, InputError
from vla_rl.policy import Memory
from vla_rl.policy.checks import probe_observation
from vla_rl.runs.hashes import hash_checkpoint, hash_policy, same_hash
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl_policies.mini import MiniBlindConfig, MiniConfig
from vla_rl_policies.statistics import FeatureSamples

MAIN = families("mini_token", "mini_blind", "pi0", "pi05", "smolvla", "diffusion", "openvla", "openvla_oft_l1")
ARM = robot(joints(5))
FIRST = np.random.default_rng(0).uniform(-1, 1, (300, 5)) * [1, 0, 1, 1, 100]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """By family, the settings of a policy that has the statistics of `FIRST`."""
    found = {}

    def tune(family):
        if family not in found:
            policy = STARTS[family]().load_for_sft(ARM, CPU, motions(ARM, FIRST))
            found[family] = saved(policy, family, tmp_path_factory.mktemp(family) / "policy")
        return found[family]

    return tune


def samples(values, bound=np.inf):
    return FeatureSamples("action", ["x"], np.float64(values)[:, None], 1e-4, bound)


@pytest.mark.parametrize("bound", [1.0, np.inf])
@pytest.mark.parametrize("pair", [("q01", "q99"), ("q10", "q90"), ("min", "max"), ("mean", "std")])
@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_a_value_in_one_row_of_2000_normalises_within_bounds_and_far_from_the_rest(pair, bound, jitter):
    values = np.r_[np.random.default_rng(0).normal(-1, jitter, 1999), 1.0]
    first, second = (samples(values, bound).measure()[name] for name in pair)
    centre, scale = (first, second) if pair[1] == "std" else ((first + second) / 2, (second - first) / 2)
    normalised = (values - centre) / scale
    assert np.abs(normalised).max() <= min(bound, 5) + 1e-9 and normalised[-1] - normalised[0] > 0.99


def test_ordinary_data_keeps_its_own_quantiles_and_deviation():
    values = np.random.default_rng(0).normal(3, 2, 2000)
    found = samples(values).measure()
    assert [found["q01"], found["q99"], found["std"]] == pytest.approx(
        [*np.quantile(values, [0.01, 0.99]), values.std()]
    )
    assert not samples(values).misfits(found["mean"], found["std"]) and not samples(values).outliers()


def test_what_little_is_clamped_and_what_few_rows_decide_is_said():
    values = np.linspace(-1, 1.02, 1011)
    [caveat] = samples(values, bound=1.0).caveats(np.zeros(1), np.ones(1))
    assert caveat.startswith("In 10 of 1011 rows, the demonstrations are clamped")
    assert "the action's x" in samples(np.r_[values, 500]).outliers()[0]


@pytest.mark.parametrize("family", MAIN)
def test_a_second_fine_tune_measures_again_just_what_does_not_fit(tuned, family, tmp_path):
    config, second = tuned(family), FIRST.copy()
    second[:, 1] = 0.6  # was constant
    second[:, 2] += 40  # is shifted
    second[5, 3] = 30  # is rarely far
    second[:, 4] /= 1000  # is in other units
    states = motions(ARM, FIRST)[0].observation.state["joints"] + [0, 0, 50]
    before, policy = config.load(ARM, CPU), config.load_for_sft(ARM, CPU, motions(ARM, second, states))

    said = " ".join(policy.caveats)
    assert f"the action's {', '.join(ARM.action.names[1:])}, so there they were measured again" in said
    again = saved(policy, family, tmp_path / "second").load(ARM, CPU)
    targets, actions = round_trip(again, ARM, second)
    assert_same_actions(policy, actions, second)
    assert np.abs(targets).max() <= 5.1 and targets[:, 4].std() > 0.2
    np.testing.assert_array_equal(targets[:, 0], round_trip(before, ARM, FIRST)[0][:, 0])
    if policy.conventions.state:
        assert "the state's joints.2, so" in said
        assert again.normalise_state(torch.from_numpy(np.float32(states))).abs().max() <= 5.1
    assert hash_checkpoint(again) == hash_checkpoint(policy)
    assert not same_hash(hash_checkpoint(before), hash_checkpoint(again))
    assert not same_hash(hash_policy(before), hash_policy(again))


@pytest.mark.parametrize("family", MAIN)
def test_statistics_that_fit_are_kept(tuned, family):
    policy = tuned(family).load_for_sft(ARM, CPU, motions(ARM, FIRST[:200]))
    assert hash_checkpoint(policy) == hash_checkpoint(tuned(family).load(ARM, CPU))
    assert "statistics" not in " ".join(policy.caveats)


@pytest.mark.parametrize("family", MAIN)
def test_a_trained_policy_moves_to_a_wider_robot_with_other_cameras(tuned, family, tmp_path):
    spec = robot(joints(35), state=40, cameras={"scene": (20, 24), "wrist": (12, 12), "side": (16, 16)})
    taught = np.random.default_rng(1).uniform(100, 200, (50, 35))
    with pytest.raises(InputError, match=r"policy\.new_robot=true"):
        tuned(family).load_for_sft(spec, CPU, motions(spec, taught))
    config = replace(tuned(family), new_robot=True)
    with pytest.raises(InputError, match="only `vla-rl sft`"):
        config.load(ARM, CPU)

    policy = config.load_for_sft(spec, CPU, motions(spec, taught))
    again = saved(policy, family, tmp_path / "moved").load(spec, CPU)
    assert hash_checkpoint(again) == hash_checkpoint(config.load_for_sft(spec, CPU, motions(spec, taught)))
    assert_same_actions(policy, round_trip(again, spec, taught)[1], taught)
    said = " ".join(policy.caveats)
    assert all(role in policy.conventions.cameras or f"camera '{role}'" in said for role in spec.cameras)
    assert len(policy.conventions.cameras) == {"mini_token": 1, "mini_blind": 0, "openvla": 1}.get(family, 3)
    assert ("max_action_dim is" in said) == (family in ("pi0", "pi05", "smolvla"))
    if not family.startswith("mini"):  # whose head starts anew
        old, new = tuned(family).load(ARM, CPU).state_dict(), again.state_dict()
        kept = [name for name in old if name in new and torch.equal(old[name], new[name])]
        assert len(kept) > 0.7 * len(old)

    context = again.condition(again.encode(probe_observation(spec, 2, again.history)))
    targets = again.from_env(torch.full((2, again.horizon, 35), 120.0), context)
    imitation_errors(again, context, targets, draw_noise(again, 2, torch.Generator()), 0.0).mean().backward()
    assert any(each.grad is not None and each.grad.any() for each in again.trainable().values())


@pytest.mark.parametrize("family", families("pi0", "diffusion", "openvla_oft_l1"))
def test_a_base_takes_the_flips_of_its_dataset(family):
    for camera in (Camera("observation.images.top"), Camera("observation.images.top", upside_down=True)):
        stored = Conventions(ARM.action, {"scene": camera}, ("joints",))
        policy = STARTS[family]().load_for_sft(ARM, CPU, motions(ARM, FIRST, conventions=stored))
        key = "scene" if family.startswith("openvla") else camera.key
        assert policy.conventions.cameras == {"scene": replace(camera, key=key)}


@pytest.mark.parametrize("family", families("mini_blind", "pi0", "openvla"))
def test_a_gripper_with_other_ends_is_converted(family, tmp_path):
    usual, other = robot(ActionSpec()), robot(ActionSpec(gripper_close=0, gripper_open=1))
    taught = np.c_[np.random.default_rng(0).uniform(-1, 1, (40, 6)), np.tile([1, -1], 20)]
    theirs = np.c_[taught[:, :6], np.tile([0, 1], 20)]
    first = STARTS[family]().load_for_sft(usual, CPU, motions(usual, taught))
    policy = saved(first, family, tmp_path / "first").load_for_sft(other, CPU, motions(other, theirs))
    targets, actions = round_trip(policy, other, theirs)
    np.testing.assert_allclose(targets, round_trip(first, usual, taught)[0], atol=1e-6)
    assert_same_actions(policy, actions, theirs)
    assert policy.conventions.action == usual.action


@pytest.mark.parametrize("family", families("openvla"))
def test_a_gripper_that_was_open_or_closed_can_learn_to_stop_halfway(family, tmp_path):
    spec = robot(ActionSpec())
    taught = np.c_[np.random.default_rng(0).uniform(-1, 1, (40, 6)), np.tile([1, -1], 20)]
    config = saved(STARTS[family]().load_for_sft(spec, CPU, motions(spec, taught)), family, tmp_path / "first")
    taught[::3, 6] = 0.3
    policy = saved(config.load_for_sft(spec, CPU, motions(spec, taught)), family, tmp_path / "second").load(spec, CPU)
    assert_same_actions(policy, round_trip(policy, spec, taught)[1], taught)


@pytest.mark.parametrize("family", families("pi0", "pi05", "smolvla", "openvla_oft"))
def test_a_long_instruction_arrives_whole_or_is_refused(family):
    policy, seen = STARTS[family]().load(ARM, CPU), probe_observation(ARM, 1)

    def heard(instruction):
        return policy.features(policy.condition(policy.encode(replace(seen, instructions=(instruction,)))))

    assert not torch.equal(heard("go " * 250 + "up"), heard("go " * 250 + "in"))
    with pytest.raises(InputError, match=r"prompt of \d+ tokens.*at most"):
        heard("go " * 2100)


@pytest.mark.parametrize("family", families("mini_blind", "pi0", "diffusion", "openvla"))
def test_random_weights_act_within_the_range_of_the_environment(family):
    spec = robot(replace(joints(2), low=100, high=500))
    policy = STARTS[family]().load(spec, CPU)
    context = policy.condition(policy.encode(probe_observation(spec, 1, policy.history)))
    assert policy.to_env(torch.zeros(1, 1, policy.width), context).flatten().tolist() == pytest.approx([300, 300])


def test_mini_learns_new_words_and_says_when_it_meets_others(tuned, caplog):
    spec = robot(joints(5), instruction="turn left")
    before, policy = (
        tuned("mini_blind").load(spec, CPU),
        tuned("mini_blind").load_for_sft(spec, CPU, motions(spec, FIRST)),
    )
    assert "left, turn" in before.caveats[0] and "words" not in " ".join(policy.caveats)
    old, new = (each.encode(probe_observation(spec, 1)) for each in (before, policy))
    assert (old.words.sum(), new.words.sum()) == (0, 2)
    torch.testing.assert_close(old.features, new.features)
    policy.encode(replace(probe_observation(spec, 1), instructions=("turn right",)))
    assert "never seen the words: right" in caplog.text


def test_mini_blind_reads_a_goal_beside_the_arm_but_a_stored_run_goes_on_without():
    spec = replace(ARM, state={"eef_pos": 3, "eef_quat": 4, "finger_pos": 2, "joint_pos": 7, "goal_pos": 3})
    assert MiniBlindConfig().load(spec, CPU).conventions.state == (*Conventions.state, "goal_pos")
    kept = MiniBlindConfig.migrate({"path": None})
    assert MiniBlindConfig(**kept).load(spec, CPU).conventions.state == Conventions.state


def test_mini_keeps_its_sight_on_a_robot_with_other_actions():
    state, cameras = {"eef_pos": 3, "eef_quat": 4, "finger_pos": 2}, {"scene": (64, 64), "wrist": (64, 64)}
    spec = replace(robot(ActionSpec(rate_hz=10), cameras=cameras, instruction="put the red cube"), state=state)
    seen = probe_observation(spec, 30)
    shown = [replace(motions(ARM, FIRST[:30])[0], observation=seen)]
    moved = MiniConfig(new_robot=True).load_for_sft(replace(spec, action=ARM.action), CPU, shown)
    base = MiniConfig().load(spec, CPU)
    torch.testing.assert_close(moved.backbone.state_dict(), base.backbone.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("family", families("pi0"))
def test_a_run_is_not_resumed_with_other_statistics(family, tmp_path):
    spec = PuppetConfig().spec()
    actions = random_script(0)[1]
    for name, taught in (("first", actions), ("other", actions[:60])):
        saved(STARTS[family]().load_for_sft(spec, CPU, motions(spec, taught)), family, tmp_path / name)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    job = ("sim._target_=tests.policies.robots.PuppetConfig", "eval.videos=0", f"run.dir={tmp_path / 'run'}")
    vla_rl.eval(*job, f"policy.path={tmp_path / 'first'}", "eval.episodes=1")
    with pytest.raises(InputError, match="statistics"):
        vla_rl.eval(*job, f"policy.path={tmp_path / 'other'}", "eval.episodes=1", "run.resume=true")
    assert (
        vla_rl.eval(*job, f"policy.path={tmp_path / 'copy'}", "eval.episodes=1", "run.resume=true").eval.episodes == 1
    )


@pytest.mark.slow
def test_mini_blind_learns_targets_in_pixels_millimetres_and_a_rare_gripper():
    rng = np.random.default_rng(0)
    states = rng.uniform(-1, 1, (400, 3)) * [200, 0.1, 0] + [256, 0, 7]
    states[:3, 2] = 8
    taught = np.c_[states[:, 0] + 10, 0.02 * states[:, 1], np.full(400, 0.6), 255 * (states[:, 2] - 7)]
    spec = robot(joints(4))
    [shown] = motions(spec, taught, states)
    policy, generator = MiniBlindConfig().load_for_sft(spec, CPU, [shown]), torch.Generator().manual_seed(0)
    context, optimizer = policy.encode(shown.observation), torch.optim.Adam(policy.trainable().values(), 2e-3)
    targets = policy.from_env(torch.from_numpy(shown.actions)[:, None].expand(-1, policy.horizon, -1), context)
    for _ in range(400):
        optimizer.zero_grad()
        draws = draw_noise(policy, 400, generator)
        imitation_errors(policy, policy.augment(context, generator), targets, draws, 0.0).mean().backward()
        optimizer.step()
    done = deploy(policy, FlowSDEConfig()).act(shown.observation, [Memory(rng) for _ in states])[:, 0]
    np.testing.assert_array_less(np.abs(done - taught).mean(axis=0), [15, 1.5e-4, 1e-4, 10])
    assert done[:3, 3].min() > 128 > done[3:, 3].max()
