"""The messages of openpi's examples, made with its own client and image tools."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from openpi_client.image_tools import resize_with_pad
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from scipy.spatial.transform import Rotation

from tests.off_policy.test_acting import Remembering
from tests.off_policy.toys import CountingConfig, start
from tests.serving.served import at, served
from tests.toy_sims import LineConfig
from vla_rl.algorithms import ResidualConfig
from vla_rl.contracts import ActionSpec, Camera, Conventions, EnvSpec, Episode, Task
from vla_rl.policy import Agent, Memory
from vla_rl.policy.checks import probe_observation
from vla_rl.policy.conventions import DROID
from vla_rl.sampling import FlowSDEConfig
from vla_rl.sampling.deployment import deploy
from vla_rl_policies.mini import MiniConfig
from vla_rl_sims.tabletop import TabletopConfig

pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used as a context manager")  # by openpi's client
CPU = torch.device("cpu")
POSE, JOINTS = {"eef_pos": 3, "eef_quat": 4, "finger_pos": 2}, {"joint_pos": 7, "gripper_pos": 1}


def lab(state, action, size=(64, 64), roles=("scene", "wrist")):
    return EnvSpec("lab", "lab", (Task(0, "go", "go", 9),), dict.fromkeys(roles, size), state, action)


class Watching(Agent):
    """Keeps what it last saw. Every coordinate of its action number t is (t + 1) / 100."""

    def __init__(self, spec, chunk=2, horizon=12, state=None, mirror=False):
        super().__init__()
        cameras = {role: Camera(role, mirror) for role in spec.cameras}
        self.conventions = Conventions(spec.action, cameras, tuple(spec.state) if state is None else state)
        self.label, self.chunk, self.horizon = "watching", chunk, horizon

    def act(self, observation, memories):
        return self.plan(observation, memories)[:, : self.chunk]

    def plan(self, observation, memories, overlaps=None):
        self.seen, steps = observation, np.arange(1, self.horizon + 1) / 100
        return np.broadcast_to(steps[:, None], (len(memories), self.horizon, self.conventions.action.size))

    def save(self, folder):
        raise NotImplementedError


def picture(height, width):
    """Red grows to the right and green downward, whatever the size."""
    rows, columns = ((np.arange(size) + 0.5) / size for size in (height, width))
    return (40 + 200 * np.stack(np.broadcast_arrays(columns, rows[:, None], 0.5), axis=-1)).astype(np.uint8)


def assert_shows_the_picture(frames, size):
    assert frames.shape == (1, *size, 3)
    assert np.abs(frames[0].astype(int) - picture(*size)).max() <= 4


def libero_message(turn=(3.0, 0.2, 0.1)):
    frame = resize_with_pad(np.ascontiguousarray(picture(256, 256)[:, ::-1]), 224, 224)
    state = np.array([0.1, 0.2, 0.3, *turn, 0.04, -0.04])
    return {"observation/image": frame, "observation/wrist_image": frame, "observation/state": state, "prompt": "go"}


def droid_message(**others):
    frame = resize_with_pad(picture(720, 1280), 224, 224)
    sent = {"exterior_image_1_left": frame, "wrist_image_left": frame, "joint_position": np.arange(7) / 10}
    sent |= {"gripper_position": np.array([0.5])} | others
    return {f"observation/{key}": value for key, value in sent.items()} | {"prompt": "go"}


def ask(agent, spec, message, say=print):
    with served(agent, spec, say) as url:
        return WebsocketClientPolicy(url).infer(message)["actions"]


@pytest.mark.parametrize("state", [Conventions.state, tuple(POSE), ("eef_pos",), ()])
def test_liberos_client_gets_five_actions_for_its_mirrored_frames_and_its_pose(state):
    agent = Watching(spec := lab(POSE, ActionSpec()), state=state)
    np.testing.assert_allclose(ask(agent, spec, libero_message())[:, 0], [0.01, 0.02, 0.03, 0.04, 0.05], atol=1e-6)
    assert_shows_the_picture(agent.seen.images["wrist"], (64, 64))
    sent = {"eef_pos": [0.1, 0.2, 0.3], "eef_quat": Rotation.from_rotvec([3.0, 0.2, 0.1]).as_quat()}
    for name, values in agent.seen.state.items():
        np.testing.assert_allclose(values[0], sent.get(name, [0.04, -0.04]), atol=1e-6)


def test_liberos_client_also_fits_a_policy_whose_dataset_names_no_part_of_the_state():
    agent = Watching(spec := lab({"state": 8}, ActionSpec()), mirror=True)
    assert ask(agent, spec, libero_message()).shape == (5, 7)
    assert (agent.seen.state["state"] == libero_message()["observation/state"]).all()
    assert_shows_the_picture(agent.seen.images["scene"], (64, 64))


@pytest.mark.parametrize("chunk", [2, 10, 12])
@pytest.mark.parametrize("gripper", [np.array([0.5]), np.float32(0.5)])
def test_droids_client_gets_exactly_ten_actions_and_its_bars_are_taken_off(chunk, gripper):
    agent = Watching(spec := lab(JOINTS, DROID.action, (90, 160)), chunk)
    actions = ask(agent, spec, droid_message(gripper_position=gripper))
    np.testing.assert_allclose(actions, np.tile(np.arange(1, 11)[:, None] / 100, 8), atol=1e-6)
    assert_shows_the_picture(agent.seen.images["scene"], (90, 160))
    np.testing.assert_allclose(agent.conventions.state_vector(agent.seen)[0], [*np.arange(7) / 10, 0.5])


def test_what_a_policy_does_not_predict_holds_the_robot_still_and_is_noted():
    lines, agent = [], Watching(spec := lab(JOINTS, DROID.action, (180, 320)), horizon=4)
    actions = ask(agent, spec, droid_message(), lines.append)
    np.testing.assert_allclose(actions[3:], [[0.04] * 8] + [[0] * 7 + [0.04]] * 6, atol=1e-6)
    assert len(lines) == 1 and "open_loop_horizon to 4" in lines[0]


def test_droids_client_is_not_given_joint_targets_to_execute_as_velocities():
    spec = lab(JOINTS, replace(DROID.action, mode="absolute"))
    with pytest.raises(RuntimeError, match="executes 7 joint velocities"):
        ask(Watching(spec), spec, droid_message())


@pytest.mark.parametrize("state", [JOINTS, {"left": 7, "right": 7}, {"finger_pos": 2, "eef_pos": 3, "force": 3}])
@pytest.mark.parametrize("mirror", [False, True])
def test_one_vector_is_the_policys_own_and_frames_are_as_its_dataset_has_them(state, mirror):
    agent = Watching(spec := lab(state, DROID.action, roles=("top", "left_wrist")), mirror=mirror)
    vector, frame = np.arange(sum(state.values())), picture(48, 48)[:, :: -1 if mirror else 1]
    first = np.moveaxis(frame, 2, 0) / 255  # as openpi's server takes it too
    message = {"observation/image": frame, "observation/wrist_image": first, "observation/state": vector}
    assert ask(agent, spec, message | {"prompt": "go"}).shape == (2, 8)
    assert agent.conventions.state_vector(agent.seen).tolist() == [vector.tolist()]
    for frames in agent.seen.images.values():
        assert_shows_the_picture(frames, (64, 64))


def test_our_own_keys_win_over_a_further_one():
    agent = Watching(spec := LineConfig().spec(), state=("x",))
    ask(agent, spec, at(0.5, **{"observation/state": np.zeros(14)}))
    assert agent.seen.state["x"] == 0.5


def test_a_frame_of_another_shape_is_neither_stretched_nor_cut_and_is_noted():
    lines, agent = [], Watching(spec := lab({}, ActionSpec(), roles=["scene"]))
    ask(agent, spec, {"images/scene": picture(1080, 1920), "prompt": "go"}, lines.append)
    assert (agent.seen.images["scene"][0] == resize_with_pad(picture(1080, 1920), 64, 64)).all()
    assert "1080 × 1920" in lines[0]


@pytest.mark.slow
@pytest.mark.lerobot
def test_a_policy_that_resizes_gets_each_clients_own_pixels():
    from vla_rl_policies.pi0 import Pi0TinyConfig

    spec = lab(JOINTS, DROID.action, (16, 16))
    agent = deploy(Pi0TinyConfig(conventions="droid").load(spec, CPU), FlowSDEConfig())
    with served(agent, spec, batch=2) as url:
        assert WebsocketClientPolicy(url).infer(droid_message())["actions"].shape == (10, 8)
        for size in [(224, 224), (180, 320), (31, 17)]:
            seen = probe_observation(lab(JOINTS, DROID.action, size), 1)
            message = {f"images/{role}": frames[0] for role, frames in seen.images.items()}
            message |= {f"state/{name}": values[0] for name, values in seen.state.items()}
            expected = spec.action.clip(agent.act(seen, [Memory(np.random.default_rng(1))])[0])
            found = WebsocketClientPolicy(url).infer(message | {"prompt": "go", "seed": 1})["actions"]
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_missing_history_axis_is_named():
    agent = deploy(Remembering(), FlowSDEConfig())
    with pytest.raises(RuntimeError, match=f"lacks the history axis.*stack {agent.history} along"):
        ask(agent, LineConfig().spec(), at())


class Heading(Watching):
    """Heads for x = 0 in all four actions of a chunk, ever more slowly."""

    def plan(self, observation, memories, overlaps=None):
        first = -observation.state["eef_pos"][:, :1, None]
        return np.broadcast_to(first / np.arange(1, 5)[:, None], (len(memories), 4, 7))


class HeadingConfig(CountingConfig):
    def load(self, spec, device):
        return Heading(spec, chunk=4, state=Conventions.state)


def test_a_residual_never_finishes_an_earlier_episodes_chunk_after_a_silent_reset(tmp_path):
    spec = lab(POSE, ActionSpec(), (32, 32))
    agent = start(ResidualConfig(), spec, tmp_path, HeadingConfig()).agent  # its correction is still zero

    def ours(x, **others):
        frames = {f"images/{role}": picture(32, 32) for role in spec.cameras}
        state = {"state/eef_pos": [x, 0, 0], "state/eef_quat": [1, 0, 0, 0], "state/finger_pos": [0, 0]}
        return frames | state | {"prompt": "go"} | others

    with served(agent, spec) as url:
        silent, marking = WebsocketClientPolicy(url), WebsocketClientPolicy(url)
        silent.infer(ours(0.4))
        silent.reset()
        assert silent.infer(ours(-0.4))["actions"][0, 0] == pytest.approx(0.4)
        marking.infer(ours(0.4, reset=True))
        assert marking.infer(ours(0.3))["actions"][0, 0] == pytest.approx(-0.2)
        five = silent.infer(libero_message())["actions"]
    np.testing.assert_allclose(five[:, 0], [-0.1, -0.1 / 2, -0.1 / 3, -0.1 / 4, 0], atol=1e-6)


def test_the_example_in_the_docs_has_a_state_that_the_tabletop_gives_and_a_wrong_sign_is_noted():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    code, sim, lines, names = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], TabletopConfig(workers=0), [], {}
    agent = deploy(MiniConfig().load(sim.spec(), CPU), FlowSDEConfig())
    with served(agent, sim.spec(), lines.append) as url:
        exec(code.replace("8000", url.rpartition(":")[2]), names)
        names["client"].infer(names["message"] | {"state/finger_pos": [0.04, 0.04]})
    assert names["actions"].shape == (agent.chunk, 7)
    assert len(lines) == 1 and "finger_pos[1] is 0.04" in lines[0]
    with replace(sim, slots=1).open() as env:
        real = env.reset([0], [Episode("pick_place", 0, "val", 0)]).state["finger_pos"][0]
    np.testing.assert_allclose(names["message"]["state/finger_pos"], real, atol=0.005)
