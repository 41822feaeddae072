"""What is refused before Isaac starts."""

import socket
import sys
import threading
from dataclasses import dataclass
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from vla_rl.contracts import InputError
from vla_rl_sims.isaac import launch, unavailable
from vla_rl_sims.isaac.launch import _quiet_and_noninteractive

TASK = (
    *("sim=isaac", "sim.factory=some:task", "sim.instruction=go", "sim.success=terminated", "sim.max_steps=5"),
    *("sim.state.eef_pos=obs[0:3]", "sim.action.size=2", "sim.action.rate_hz=10"),
)


def test_the_spec_follows_from_the_settings_alone(settings):
    spec = settings(*TASK, "sim.cameras.scene=rgb", "sim.image_size=[48,64]", "sim.state.joint_pos=obs[:5]").spec()
    assert (spec.cameras, spec.state) == ({"scene": (48, 64)}, {"eef_pos": 3, "joint_pos": 5})
    assert (spec.action.size, spec.action.rate_hz, spec.action.space) == (2, 10, "other")
    assert [(task.instruction, task.max_steps) for task in spec.tasks] == [("go", 5)]


@pytest.mark.parametrize(
    ("argument", "complaint"),
    [
        ("sim.factory=null", "needs a task.*sim=isaac_stack"),
        ("sim.suite=Isaac-Cartpole", "sim.suite .*left out with sim.factory"),
        ("sim.instruction=null", "sim.instruction"),
        ("sim.success=null", "sim.success"),
        ("sim.max_steps=null", "sim.max_steps"),
        ("sim.state.eef_pos=null", "at least one field"),
        ("sim.state.joint_pos=obs", r"obs\[START:STOP\]"),
        ("sim.state.joint_pos=obs[-2:]", r"obs\[START:STOP\]"),
        ("sim.action.size=null", "sim.action.size"),
        ("sim.action.rate_hz=null", "sim.action is not valid: action.rate_hz"),
        ("sim.image_size=big", "sim.image_size"),
        ("sim.device=gpu", "cpu, cuda or cuda:N"),
        ("sim.renderer=rtx", "newton"),
    ],
)
def test_incomplete_settings_are_refused(settings, argument, complaint):
    with pytest.raises(InputError, match=complaint):
        settings(*TASK, argument).spec()


def test_without_isaac_lab_the_setup_command_is_named(settings, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("vla_rl.envs.side_environment.installed_version", lambda name: None)
    assert "vla-rl setup sim=isaac" in unavailable()
    with pytest.raises(InputError, match="vla-rl setup sim=isaac"):
        settings("sim=isaac_stack").spec()


def test_a_question_about_the_licence_is_refused_and_not_waited_for():
    stdin = sys.stdin
    with pytest.raises(InputError, match="OMNI_KIT_ACCEPT_EULA"), _quiet_and_noninteractive():
        input("Do you accept?")
    assert sys.stdin is stdin


@dataclass
class Spawner:
    usd_path: str


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "robot.usd").touch()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_a_missing_asset_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"is not a folder.*sim.assets=DIR"):
        launch.use_asset_root(str(tmp_path / "absent"))


def test_a_server_is_asked_for_each_file(server):
    launch.check_assets([Spawner(f"{server}/robot.usd")])
    with pytest.raises(InputError, match=r"table.usd, which cannot be fetched: the server has no such file"):
        launch.check_assets([Spawner(f"{server}/robot.usd"), {"table": Spawner(f"{server}/table.usd")}])


def test_a_silent_server_is_given_up_on_unless_isaac_lab_has_a_copy(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(launch, "DEADLINE_S", 0.1)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        scene = Spawner(f"http://127.0.0.1:{port}/robot.usd")
        with pytest.raises(InputError, match=r"cannot be fetched.*sim.assets=DIR"):
            launch.check_assets(scene)
        (folder := tmp_path / f"http/127.0.0.1_{port}").mkdir(parents=True)
        (folder / "robot.usd").touch()
        launch.check_assets(scene)
