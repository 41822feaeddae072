"""One tabletop scene."""

from collections import deque
from collections.abc import Callable
from functools import cache

import mujoco
import numpy as np

from vla_rl.contracts import Episode, RunError, World, require
from vla_rl_sims.rendering import Renderer
from vla_rl_sims.tabletop import panda
from vla_rl_sims.tabletop.expert import Expert
from vla_rl_sims.tabletop.scene import plain_model, varied_model
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.variation import CAMERAS, PLAIN, Variation, noise_seed, noisy_frame, noisy_state, read_state

_START = np.array([[0.42, -0.08, 0.16], [0.52, 0.08, 0.22]])  # the box in which the tool starts
_FILM_SIZE, _INSET = (240, 320), 64


@cache
def _plain(suite: str) -> tuple[mujoco.MjModel, Renderer]:
    return plain_model(suite), Renderer(plain_model(suite))


class TabletopWorld(World):
    """One slot. `vary` returns each episode's variation, which may be fixed: `lambda _: Variation(delay_s=0.1)`."""

    def __init__(self, suite: str, image_size: int, vary: Callable[[Episode], Variation] = lambda _: PLAIN) -> None:
        self._name, self._suite, self._size, self._vary = suite, SUITES[suite], image_size, vary
        self.model, self.renderer = _plain(suite)
        self.data = mujoco.MjData(self.model)
        self.substeps = round(1 / (panda.ACTION.rate_hz * self._suite.timestep))
        self._cameras = {name: self.model.camera(name).id for name in (*CAMERAS, "audience")}
        self._hand = self.model.body("hand").id

    def reset(self, episode: Episode, joints: np.ndarray | None = None) -> None:
        """Start `episode`. If `joints` `[7]` are given, the arm starts there."""
        self._apply_variation(self._vary(episode))
        rng = np.random.default_rng(episode.start_seed)
        data, grip = self.data, self._suite.grip
        mujoco.mj_resetData(self.model, data)
        self._episode, self._steps = episode, 0
        self._expert: Expert | None = None
        self.goal_rotation = panda.turn(np.array([0.0, 0.0, rng.uniform(-0.1, 0.1)])) @ panda.DOWN
        start = panda.solve_joints(panda.HOME, rng.uniform(*_START), self.goal_rotation, self.model.jnt_range, 6)
        data.qpos[:7] = data.ctrl[:7] = start if joints is None else joints
        data.qpos[7:9], data.ctrl[7:9] = (panda.FINGER_OPEN,) * 2 if grip is None else (grip - 1e-5, 0.0)
        self._suite.lay_out(data, rng, self.variation.outskirts)

    def act(self, action: np.ndarray) -> bool:
        data = self.data
        self._delayed_actions.append(action.copy())
        self.advance(self._arrival)
        if (arrived := self._delayed_actions.popleft()) is not None:
            panda.control(arrived, data.qpos, self.model.jnt_range, self.goal_rotation, data.ctrl)
        self.advance(self.substeps - self._arrival)
        return self.succeeded()

    def advance(self, steps: int) -> None:
        """Take so many physics steps without changing the servos' targets."""
        expected = self.data.time + steps * self._suite.timestep
        if steps:
            mujoco.mj_step(self.model, self.data, steps)
        self._steps += steps
        if abs(self.data.time - expected) > 1e-6:  # MuJoCo answers divergence by silently resetting the scene
            raise RunError(f"The tabletop physics diverged in {self._episode}. Please report this.")

    def succeeded(self) -> bool:
        return self._suite.success(self.data, self._episode.task)

    def observe(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        self._update_poses()
        data, variation = self.data, self.variation
        frames = {role: self._draw(role, self._size, self._size) for role in CAMERAS}
        state = read_state(data.qpos, data.site_xpos[0], data.xquat[self._hand])
        if variation.pixel_noise:
            frames = {role: noisy_frame(frames[role], variation, self._noise_seed(role)) for role in CAMERAS}
        if variation.position_noise or variation.angle_noise:
            state = noisy_state(state, variation, self._noise_seed("state"))
        return frames, state

    def picture(self) -> np.ndarray:
        """Return an anti-aliased view of the whole robot, with the policy's two views in a corner."""
        self._update_poses()
        height, width = _FILM_SIZE
        fine = self._draw("audience", 2 * height, 2 * width).astype(np.uint16)
        frame = ((fine[::2, ::2] + fine[1::2, ::2] + fine[::2, 1::2] + fine[1::2, 1::2]) // 4).astype(np.uint8)
        frame[: 2 * _INSET, :_INSET] = np.concatenate([self._draw(role, _INSET, _INSET) for role in CAMERAS])
        return frame

    def expert_action(self, imperfection: float) -> np.ndarray:
        if self._expert is None:
            self._expert = Expert(self._suite, self._episode, self.variation.delay_s)
        return self._expert.act(self.data.qpos, self.data.ctrl, self.landmarks(), imperfection)

    def landmarks(self) -> np.ndarray:
        return self._suite.landmarks(self.data, self._episode.task)

    def _apply_variation(self, variation: Variation) -> None:
        require(variation.delay_s >= 0, "delay_s", variation.delay_s, "0 or more")
        self.variation = variation
        if variation == PLAIN:
            self.model, self.renderer = _plain(self._name)
        else:
            self.model = varied_model(self._name, variation, self.data)
            self.renderer = Renderer(self.model)
        self.delay = round(variation.delay_s / self._suite.timestep)  # in physics steps
        periods = max(self.delay - 1, 0) // self.substeps  # an action arrives so many calls later,
        self._arrival = self.delay - periods * self.substeps  # after so many of that call's physics steps
        self._delayed_actions: deque[np.ndarray | None] = deque([None] * periods)

    def _noise_seed(self, sensor: str) -> int:
        return noise_seed(sensor, self._episode, self._steps // self.substeps)

    def _update_poses(self) -> None:
        """Recompute the poses, which `mj_step` leaves one step behind the joints."""
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)

    def _draw(self, camera: str, height: int, width: int) -> np.ndarray:
        return self.renderer.render(self.data, self._cameras[camera], height, width)
