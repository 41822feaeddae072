"""One tabletop scene."""

from functools import cache
from pathlib import Path

import mujoco
import numpy as np

from vla_rl.contracts import Episode, RunError, World
from vla_rl.contracts.episode import derive_seed
from vla_rl_sims.rendering import Renderer
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.expert import Expert
from vla_rl_sims.tabletop.suites import SUITES

CAMERAS = ("scene", "wrist")
_START = np.array([[0.42, -0.08, 0.16], [0.52, 0.08, 0.22]])  # the box in which the tool starts
_FILM_SIZE, _INSET = (240, 320), 64


@cache
def _load(suite: str) -> tuple[mujoco.MjModel, Renderer]:
    """Layouts live in `MjData`, so all slots of a process share the model."""
    scene = Path(__file__).with_name("scene.xml").read_text(encoding="utf-8")
    model = mujoco.MjModel.from_xml_string(scene.replace("<!-- props -->", SUITES[suite].props()))
    model.opt.timestep = SUITES[suite].timestep
    return model, Renderer(model)


class TabletopWorld(World):
    def __init__(self, suite: str, image_size: int) -> None:
        self._suite, self._size = SUITES[suite], image_size
        self.model, self._renderer = _load(suite)
        self.data = mujoco.MjData(self.model)
        self._substeps = round(1 / (panda.ACTION.rate_hz * self._suite.timestep))
        self._cameras = {name: self.model.camera(name).id for name in (*CAMERAS, "audience")}
        self._hand = self.model.body("hand").id

    def reset(self, episode: Episode) -> None:
        rng = np.random.default_rng(episode.start_seed)
        data, grip = self.data, self._suite.grip
        mujoco.mj_resetData(self.model, data)
        self._episode = episode
        self._expert: Expert | None = None
        self._goal_rotation = panda.turn(np.array([0.0, 0.0, rng.uniform(-0.1, 0.1)])) @ panda.DOWN
        joints = panda.solve_joints(panda.HOME, rng.uniform(*_START), self._goal_rotation, self.model.jnt_range, 6)
        data.qpos[:7] = data.ctrl[:7] = joints
        data.qpos[7:9], data.ctrl[7:9] = (panda.FINGER_OPEN,) * 2 if grip is None else (grip - 1e-5, 0.0)
        self._suite.lay_out(data, rng)

    def act(self, action: np.ndarray) -> bool:
        data = self.data
        expected = data.time + 1 / panda.ACTION.rate_hz
        panda.control(action, data.qpos, self.model.jnt_range, self._goal_rotation, data.ctrl)
        mujoco.mj_step(self.model, data, self._substeps)
        if abs(data.time - expected) > 1e-6:  # MuJoCo answers divergence by silently resetting the scene
            raise RunError(f"The tabletop physics diverged in {self._episode}. Please report this.")
        return self._suite.success(data, self._episode.task)

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        self._update_poses()
        data = self.data
        w, x, y, z = data.xquat[self._hand].tolist()
        state = {
            "eef_pos": data.site_xpos[0].copy(),
            "eef_quat": np.array([x, y, z, w] if x >= 0 else [-x, -y, -z, -w]),
            "finger_pos": np.array([data.qpos[7], -data.qpos[8]]),  # LIBERO's signs
            "joint_pos": data.qpos[:7].copy(),
        }
        return {role: self._draw(role, self._size, self._size) for role in CAMERAS}, state

    def picture(self) -> np.ndarray:
        """The whole robot, smoothed, with the policy's two views in the corner."""
        self._update_poses()
        height, width = _FILM_SIZE
        fine = self._draw("audience", 2 * height, 2 * width).astype(np.uint16)
        frame = ((fine[::2, ::2] + fine[1::2, ::2] + fine[::2, 1::2] + fine[1::2, 1::2]) // 4).astype(np.uint8)
        frame[: 2 * _INSET, :_INSET] = np.concatenate([self._draw(role, _INSET, _INSET) for role in CAMERAS])
        return frame

    def expert_action(self, imperfection: float) -> np.ndarray:
        if self._expert is None:
            self._expert = Expert(self._suite, derive_seed("expert", self._episode.noise_seed(0)))
        return self._expert.act(self.data.qpos, self.data.ctrl, self.landmarks(), imperfection)

    def landmarks(self) -> np.ndarray:
        return self._suite.landmarks(self.data, self._episode.task)

    def _update_poses(self) -> None:
        """`mj_step` leaves the poses one step behind the joints."""
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)

    def _draw(self, camera: str, height: int, width: int) -> np.ndarray:
        return self._renderer.render(self.data, self._cameras[camera], height, width)
