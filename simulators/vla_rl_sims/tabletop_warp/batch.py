"""The slots of `sim=tabletop_warp`.

One `TabletopWorld` on the host, in MuJoCo's C engine, makes each episode's start and variation, so they equal those of
`sim=tabletop`. It also serves the expert and the videos, from a copy of a slot's joints.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import mujoco_warp as mjw
import numpy as np
import warp as wp

from vla_rl.contracts import Array, Episode, RunError, WorldBatch
from vla_rl_sims.tabletop.expert import Expert
from vla_rl_sims.tabletop.suites import SUITES
from vla_rl_sims.tabletop.variation import CAMERAS, Variation, noise_seed, noisy_state, read_state
from vla_rl_sims.tabletop.world import TabletopWorld
from vla_rl_sims.tabletop_warp.cameras import Cameras, appearance_of
from vla_rl_sims.tabletop_warp.device import RowWriter
from vla_rl_sims.tabletop_warp.physics import Physics


@dataclass
class _Slot:
    episode: Episode
    variation: Variation
    expert: Expert | None = None


class TabletopBatch(WorldBatch):
    def __init__(
        self, suite: str, image_size: int, vary: Callable[[Episode], Variation], size: int, device: wp.Device
    ) -> None:
        self._suite, self._device = SUITES[suite], device
        self._host = host = TabletopWorld(suite, image_size, vary)
        host.reset(Episode(suite, 0, "train", 0))  # slots that never get an episode still need a valid scene
        self._hand = host.model.body("hand").id
        with wp.ScopedDevice(device):
            self.physics = Physics(suite, host, size)
            self._cameras = Cameras(host, self.physics.model, self.physics.data, image_size)
            arrays = [*self.physics.persistent_arrays(), self.physics.success_test.roles, self._cameras.appearance]
            self._starts = RowWriter(arrays, then=self.physics.launch_poses)
        self._slots: dict[int, _Slot] = {}
        self._actions = np.zeros(size, np.int64)  # since each slot's reset

    def reset(self, slots: Sequence[int], episodes: Sequence[Episode]) -> None:
        with wp.ScopedDevice(self._device):
            self._starts.write(slots, (self._begin(*each) for each in zip(slots, episodes, strict=True)))

    def act(self, actions: np.ndarray, running: np.ndarray) -> np.ndarray:
        with wp.ScopedDevice(self._device):
            success, faults = self.physics.act(actions), self.physics.faults()
        self._actions += 1
        if len(broken := np.flatnonzero((faults != 0) & running)):
            fault, episode = mjw.OverflowType(int(faults[broken[0]])), self._slots[broken[0]].episode
            what = "diverged" if mjw.OverflowType.BADQACC in fault else "ran out of room for contacts or constraints"
            raise RunError(f"MuJoCo Warp {what} ({fault.name}) in {episode}. Please report this, and use sim=tabletop.")
        return success

    def observe(self, slots: Sequence[int]) -> tuple[dict[str, Array], dict[str, np.ndarray]]:
        noise, data = [self._slots[slot].variation.pixel_noise for slot in slots], self.physics.data
        with wp.ScopedDevice(self._device):
            frames = {}
            for role in CAMERAS:
                seeds = [self._noise_seed(role, slot) if size else 0 for slot, size in zip(slots, noise, strict=True)]
                frames[role] = self._cameras.draw(role, slots, noise, seeds)
        qpos, tools, hands = (
            each.numpy()[list(slots)].astype(float) for each in (data.qpos, data.site_xpos, data.xquat)
        )
        states = []
        for row, slot in enumerate(slots):
            state, variation = read_state(qpos[row], tools[row, 0], hands[row, self._hand]), self._slots[slot].variation
            if variation.position_noise or variation.angle_noise:
                state = noisy_state(state, variation, self._noise_seed("state", slot))
            states.append(state)
        return frames, {name: np.array([state[name] for state in states]) for name in states[0]}

    def picture(self, slot: int) -> np.ndarray:
        self._host.reset(self._slots[slot].episode)
        self._host.data.qpos[:] = self.physics.data.qpos[slot].numpy()
        return self._host.picture()

    def expert_actions(self, slots: Sequence[int], imperfection: float) -> np.ndarray:
        qpos, ctrl = (each.numpy().astype(float) for each in (self.physics.data.qpos, self.physics.data.ctrl))
        actions = []
        for slot, landmarks in zip(slots, self.landmarks(slots), strict=True):
            playing = self._slots[slot]
            playing.expert = playing.expert or Expert(self._suite, playing.episode, playing.variation.delay_s)
            actions.append(playing.expert.act(qpos[slot], ctrl[slot], landmarks, imperfection))
        return np.stack(actions)

    def landmarks(self, slots: Sequence[int]) -> np.ndarray:
        poses = {name: getattr(self.physics.data, name).numpy() for name in ("qpos", "mocap_pos", "mocap_quat")}
        found = []
        for slot in slots:
            for name, values in poses.items():
                getattr(self._host.data, name)[:] = values[slot]
            found.append(self._suite.landmarks(self._host.data, self._slots[slot].episode.task))
        return np.stack(found)

    def _begin(self, slot: int, episode: Episode) -> list[np.ndarray]:
        """Start `episode` on the host, and return the slot's rows for `RowWriter.write`."""
        host = self._host
        host.reset(episode)
        self._slots[slot], self._actions[slot] = _Slot(episode, host.variation), 0
        return [*self.physics.start_of(host), np.array(self._suite.roles[episode.task]), appearance_of(host)]

    def _noise_seed(self, sensor: str, slot: int) -> int:
        return noise_seed(sensor, self._slots[slot].episode, int(self._actions[slot]))
