"""An environment gets the numbers that were taught."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vla_rl
from vla_rl.contracts import Conventions, InputError
from vla_rl_sims.gymnasium import GymnasiumConfig

MODULE = "tests.sims.gymnasium.user_envs"
TARGETS = {"mode": "absolute"}


def echo(low, high, **settings):
    kwargs = {"low": low, "high": high}
    return GymnasiumConfig(f"{MODULE}:Echo", max_steps=2, workers=0, instruction="go", kwargs=kwargs, **settings)


def received(sim, action):
    with sim.open() as env:
        env.reset([0], [env.spec.episode(0, "val", 0)])
        return env.step([0], np.float32([[action]])).observation.state["received"][0]


@pytest.mark.parametrize(
    ("sim", "given", "expected"),
    [
        (echo(0, 512, action=TARGETS), [100, 600], [100, 512]),
        (echo(-3, 3, action=TARGETS), [0.5, -1.5], [0.5, -1.5]),
        (echo(-1, 1, action=TARGETS), [-0.96, 1.16], [-0.96, 1.16]),
        (echo(-3, 3, action=TARGETS | {"high": 4}), [3.5, -5], [3.5, -3]),
        (echo(0, 512, action=TARGETS, rescale=True), [0.5, 2], [384, 512]),
        (echo(-3, 3), [0.5, -1.5], [1.5, -3]),
        (echo(-3, 3, rescale=False), [0.5, -1.5], [0.5, -1.5]),
        (echo(-1, 1), [0.5, -1.5], [0.5, -1]),
        (echo(-np.inf, np.inf), [7, -9], [7, -9]),
    ],
)
def test_targets_keep_their_units_and_other_actions_span_the_box(sim, given, expected):
    assert received(sim, given) == pytest.approx(expected)


def taught(sim, actions):
    action = replace(sim.spec().action, rescaled=None).demonstrated(np.array(actions), "the data")
    return Conventions(action, {}, ())


def test_demonstrated_actions_are_not_stretched_over_a_box_until_the_user_has_chosen():
    policy = taught(echo(-0.1, 0.1), [[0.05, -0.02]])
    with pytest.raises(InputError, match=r"sim\.rescale=false .* sim\.rescale=true"):
        policy.conversion(echo(-0.1, 0.1).spec())
    for rescale, expected in ((False, 0.05), (True, 0.005)):
        sim = echo(-0.1, 0.1, rescale=rescale)
        assert received(sim, policy.conversion(sim.spec())(np.array([0.05, 0])))[0] == pytest.approx(expected)


def test_demonstrated_actions_are_not_clipped_to_a_placeholder_box():
    policy = taught(echo(-1, 1), [[1.16, 0]])
    with pytest.raises(InputError, match=r"would clip.*sim\.action\.low"):
        policy.conversion(echo(-1, 1).spec())
    sim = echo(-1, 1, action={"low": -2, "high": 2})
    assert received(sim, policy.conversion(sim.spec())(np.array([1.16, 0]))) == pytest.approx([1.16, 0])


def test_targets_that_were_stored_as_shares_of_the_box_still_are():
    sim = echo(0, 512, action=TARGETS)
    stored = Conventions(sim.spec().action, {}, ()).to_dict()
    for key in ("low", "high", "rescaled"):
        del stored["action"][key]
    conversion = Conventions.from_dict(stored, "vla_rl.json").conversion(sim.spec())
    assert received(sim, conversion(np.array([0.5, 2]))) == pytest.approx([384, 512])


@pytest.mark.parametrize(
    ("sim", "message"),
    [
        (echo(0, 255, action={"gripper_close": 255}), "value 255.*sim.rescale=false"),
        (echo(0, np.inf, rescale=True), "unbounded"),
        (echo(0, 9, rescale=True, action={"low": 1, "high": 2}), "gives `low` or `high`"),
    ],
)
def test_rescaling_is_refused_where_it_has_no_meaning(sim, message):
    with pytest.raises(InputError, match=message):
        sim.spec()


def documented(name):
    page = (Path(vla_rl.__file__).parents[1] / "docs" / "gymnasium.md").read_text()
    return re.search(rf"```yaml\n# {name}\n(.*?)```", page, re.DOTALL)[1]


SUITES = {  # its id, its dataset's camera and rate, and a target
    "pusht": ("gym_pusht:gym_pusht/PushT-v0", "observation.image", 10, [100, 400]),
    "aloha": (
        "gym_aloha:gym_aloha/AlohaInsertion-v0",
        "observation.images.top",
        50,
        [0, -0.96, 1.16, 0, -0.3, 0, 0.9] * 2,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("pusht", marks=pytest.mark.lerobot),
        pytest.param("aloha", marks=[pytest.mark.lerobot, pytest.mark.libero]),
    ],
)
def test_published_environments_get_the_targets_that_sft_was_shown(name, tmp_path, monkeypatch):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    suite, camera, rate, target = SUITES[name]
    vector = {"dtype": "float32", "shape": (len(target),), "names": None}
    picture = {"dtype": "image", "shape": (96, 96, 3), "names": ["height", "width", "channels"]}
    features = {camera: picture, "observation.state": vector, "action": vector}
    data = LeRobotDataset.create("lab/targets", rate, features, root=tmp_path / "data", video_backend="pyav")
    shown = np.float32(target) * np.linspace(0.99, 1.01, 8, dtype=np.float32)[:, None]
    for action in shown:
        frame = {camera: np.zeros((96, 96, 3), np.uint8), "observation.state": action, "action": action}
        data.add_frame(frame | {"task": "go"})
    data.save_episode()
    data.finalize()
    for file in (f"{name}.yaml", f"{name}_data.yaml"):
        (tmp_path / file).write_text(documented(file))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    monkeypatch.setenv("PYOPENGL_PLATFORM", "osmesa")
    assert f"suite: {suite}\n" in documented(f"{name}.yaml")

    data_keys = "data.path=data", f"data.conventions={name}_data.yaml"
    vla_rl.sft("policy=pi0_tiny", *data_keys, "sft.steps=2", "sft.batch_size=2", "run.dir=sft")
    logged = f"sim.suite={MODULE}:make_logged", f"sim.kwargs.name={suite}", f"sim.kwargs.log={tmp_path / 'log'}"
    short = "sim.max_steps=2", "sim.slots=1", "eval.episodes=1", "eval.videos=0"
    vla_rl.eval(f"recipe={name}.yaml", *logged, *short, "policy.path=sft/policy", "run.dir=eval")
    assert np.loadtxt("log")[-2:] == pytest.approx(np.array([target] * 2), rel=0.06, abs=0.01)


def test_a_gripper_whose_ends_the_box_would_clip_is_refused():
    with pytest.raises(InputError, match=r"gripper the ends 0 and 255, but its range is -1\.5 to 1\.5"):
        echo(-1.5, 1.5, action=TARGETS | {"gripper_close": 255, "gripper_open": 0}).spec()
