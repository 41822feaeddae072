"""The same episodes in MuJoCo Warp and in the C engine."""

import numpy as np

from vla_rl.contracts import Episode
from vla_rl.contracts.observation import to_numpy
from vla_rl_sims.tabletop import TabletopConfig
from vla_rl_sims.tabletop_warp import TabletopWarpConfig

SLOTS = 8
REST = np.tile(np.array([0, 0, 0, 0, 0, 0, -1], np.float32), (SLOTS, 1))


class Twins:
    def __init__(self, device, suite="pick_place", **settings):
        config = TabletopConfig(suite=suite, **settings)
        self.tasks = config.spec().tasks
        self.episodes = [Episode(suite, slot % len(self.tasks), "val", slot) for slot in range(SLOTS)]
        self.worlds = [config.make_world() for _ in range(SLOTS)]
        self.batch = TabletopWarpConfig(suite=suite, device=device, **settings).make_batch(SLOTS)
        self.data = self.batch.physics.data
        self.batch.reset(range(SLOTS), self.episodes)
        for world, episode in zip(self.worlds, self.episodes, strict=True):
            world.reset(episode)

    def reference(self, name):
        return np.stack([getattr(world.data, name) for world in self.worlds])

    def gap(self, name):
        """By slot and coordinate."""
        return np.abs(getattr(self.data, name).numpy() - self.reference(name))

    def align(self):
        """Give Warp the C engine's positions and velocities."""
        for name in ("qpos", "qvel"):
            getattr(self.data, name).assign(self.reference(name).astype(np.float32))
        self.batch.physics.launch_poses()

    def expert(self, imperfection=0.0):
        return np.stack([world.expert_action(imperfection) for world in self.worlds])

    def act(self, actions):
        """Warp's verdicts, and the C engine's."""
        theirs = [world.act(action) for world, action in zip(self.worlds, actions, strict=True)]
        return self.batch.act(actions, np.ones(SLOTS, bool)), np.array(theirs)

    def observe(self):
        """Frames and state by name: Warp's, and the C engine's."""
        frames, state = self.batch.observe(range(SLOTS))
        seen = [images | fields for images, fields in (world.observe() for world in self.worlds)]
        ours = {name: to_numpy(values) for name, values in (frames | state).items()}
        return ours, {name: np.stack([each[name] for each in seen]) for name in seen[0]}
