"""The checks of `vla-rl conform`: how episodes start, go on and end, and what actions, state and frames mean."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from vla_rl.contracts import Env, Episode, InputError, Observation, RunError, SimConfig, Step, to_numpy, unknown
from vla_rl.envs.config import HostedConfig

# Wide enough for float32 physics whose sums depend on the batch, and for a frame's edges that follow from it.
_STATE_TOLERANCE = 1e-3
_GREY_LEVELS, _PIXEL_SHARE = 8, 0.002
_SINGLE_STEPS, _LONG_CHUNK = 40, 20  # a long episode is played action by action, then in chunks
_AXES = "xyz"


class ContractViolation(Exception):
    """The simulator breaks the contract. The message says how, and what usually causes it."""


class NotApplicableError(Exception):
    """The check needs something that the simulator does not declare."""


def check_conformance(sim: SimConfig, on_outcome: Callable[[str, str], None]) -> dict[str, str]:
    """Open `sim` and run `CHECKS`. Return each outcome by the check's name, or raise `RunError` if any fails."""
    if isinstance(sim, HostedConfig):  # slots disturb each other only where they share a process
        workers = sim.default_workers() if sim.workers is None else sim.workers
        sim = replace(sim, slots=min(sim.slots or 2, 2), workers=1 if workers else sim.workers)
    checks, exempt = {check.__name__: check for check in CHECKS}, sim.exemptions()
    for name in exempt.keys() - checks.keys():
        raise unknown(f"check in {type(sim).__name__}.exemptions:", name, checks)
    outcomes, failures = {}, []
    with sim.open() as env:
        probe = Probe(env, repeatable="seeding" not in exempt)
        for name, check in checks.items():
            try:
                if name in exempt:
                    raise NotApplicableError(exempt[name])
                check(probe)
                outcomes[name] = "passed"
            except NotApplicableError as reason:
                outcomes[name] = f"not applicable: {reason}"
            except (ContractViolation, RunError) as fault:
                if isinstance(fault, RunError) and check is not shapes:
                    raise
                outcomes[name] = "FAILED"
                if check is seeding:  # the checks that play an episode twice would all fail for the same reason
                    probe.repeatable = False
                failures.append(f"{name}: {str(fault).rstrip('.')}.")
            on_outcome(name, outcomes[name])
            if outcomes["shapes"] == "FAILED":  # the other checks rely on the shapes
                break
    if failures:
        raise RunError("\n".join([f"sim={env.spec.simulator} breaks the environment contract.", *failures]))
    return outcomes


class Probe:
    """Plays `val` episodes of the first task. `repeatable` says whether an episode can be played twice."""

    def __init__(self, env: Env, repeatable: bool) -> None:
        self.env, self.spec, self.repeatable = env, env.spec, repeatable
        action = self.spec.action
        self.position, self.rotation = action.indices("position"), action.indices("rotation")
        # With two arms, nothing says whose tool the state describes.
        self.steerable = len(self.position) == 3 and action.coordinates[self.position[0]].mode in ("delta", "velocity")
        self.has_gripper = "finger_pos" in self.spec.state and bool(action.grippers)

    def episode(self, index: int) -> Episode:
        return self.spec.episode(self.spec.tasks[0].index, "val", index)

    def start(self, index: int = 0, slot: int = 0) -> Observation:
        return self.env.reset([slot], [self.episode(index)]).on_host()

    def actions(self, count: int, motion: Sequence[float] = ()) -> np.ndarray:
        """Return `[count, D]` with the grippers open.

        `motion` is in shares of half the range, for position, rotation and then the rest. It is measured from zero, or
        for an absolute action from the middle of its range.
        """
        spec = self.spec.action
        middle, half = spec.scale
        action = np.where([part.mode == "absolute" for part in spec.coordinates], middle, 0.0)
        for index, share in zip(
            [*self.position, *self.rotation, *spec.indices("joints", "other")], motion, strict=False
        ):
            action[index] += share * half[index]
        for index, (opens, _) in spec.grippers.items():
            action[index] = opens
        return np.tile(action.astype(np.float32), (count, 1))

    def moving_away(self, count: int, side: float = 1.0) -> np.ndarray:
        """Return actions that leave the start visibly, and upwards, where there is nothing to hit."""
        return self.actions(count, (0.5 * side, 0.5 * side, 0.3))

    def step(self, actions: np.ndarray, slots: Sequence[int] = (0,)) -> Step:
        return self.env.step(slots, np.stack([actions] * len(slots)))

    def run(self, actions: np.ndarray, chunk: int | None = None, slot: int = 0) -> Observation:
        """Execute `actions` in `slot`, and return the observation after them, or at the episode's end."""
        chunk = chunk or len(actions)
        for first in range(0, len(actions), chunk):
            step = self.step(actions[first : first + chunk], [slot])
            if ended(step):
                break
        return step.observation.on_host()


def shapes(probe: Probe) -> None:
    spec, slots = probe.spec, list(range(min(probe.env.slots, 2)))[::-1]
    first = probe.env.reset(slots, [probe.episode(slot) for slot in slots])
    step = probe.step(probe.moving_away(2), slots)
    for observation in (first.on_host(), step.observation.on_host()):
        found = {role: (str(frames.dtype), frames.shape) for role, frames in observation.images.items()}
        wanted = {role: ("uint8", (len(slots), *size, 3)) for role, size in spec.cameras.items()}
        expect(found == wanted, f"the frames are {found}, and the spec promises {wanted}")
        sizes = {name: values.shape for name, values in observation.state.items()}
        promised = {name: (len(slots), size) for name, size in spec.state.items()}
        expect(sizes == promised, f"the state is {sizes}, and the spec promises {promised}")
        for name, values in observation.state.items():
            expect(np.isfinite(values).all(), f"{name} is not finite")
        if "eef_quat" in observation.state:
            lengths = np.linalg.norm(observation.state["eef_quat"], axis=1)
            expect(np.allclose(lengths, 1, atol=1e-3), "eef_quat is not a unit quaternion")
        instructions = (spec.tasks[0].instruction,) * len(slots)
        expect(observation.instructions == instructions, "the instructions are not those of the spec's task")
    for name, shape in (("rewards", (2,)), ("actions", (2, spec.action.size)), ("steps", ()), ("success", ())):
        expect(getattr(step, name).shape == (len(slots), *shape), f"Step.{name} is {getattr(step, name).shape}")
    if step.env_rewards is not None:
        expect(step.env_rewards.shape == step.rewards.shape, f"Step.env_rewards is {step.env_rewards.shape}")
        expect(np.isfinite(to_numpy(step.env_rewards)).all(), "the simulator's own reward is not finite")


def seeding(probe: Probe) -> None:
    """An episode's start and course must follow from its identity and the actions alone."""
    first, after = probe.start(0), probe.run(probe.moving_away(4))
    slot = probe.env.slots - 1
    other = probe.start(1, slot)
    probe.run(probe.moving_away(4, side=-1), slot=slot)
    # Only the state: a frame that differs by itself is stale, which `fresh_frame` names.
    changed = differing(_state_only(first), _state_only(probe.start(0, slot)))
    expect(not changed, f"an episode starts otherwise after another one ({changed}); seed all from its start_seed")
    changed = differing(after, probe.run(probe.moving_away(4), slot=slot))
    expect(not changed, f"the same actions lead elsewhere the second time ({changed}); reset the controller too")
    expect(differing(first, other), "two episodes start alike; draw the start from the episode's start_seed")


def fresh_frame(probe: Probe) -> None:
    """The frames after a reset must show the new episode."""
    need(probe.spec.cameras, "a camera")
    probe.start()
    starts = []
    for side in (1, -1):
        before = probe.run(probe.moving_away(6, side))
        starts.append(probe.start())
        stale = all(np.array_equal(frames, starts[-1].images[role]) for role, frames in before.images.items())
        expect(not stale, "the frames after a reset are those from before it; draw again after resetting")
    if probe.repeatable:
        changed = differing(*(Observation(start.images, {}, start.instructions) for start in starts))
        expect(not changed, f"after a reset, {changed} still shows the episode before; update poses, then draw")


def chunks(probe: Probe) -> None:
    """A chunk must lead where its actions lead one by one, and must not overwrite earlier observations."""
    need(probe.repeatable, "seeding")
    ends = []
    for chunk in (4, 1):
        first = probe.start()
        kept = first.take([0])
        ends.append(probe.run(probe.moving_away(4), chunk))
        expect(not differing(first, kept), "a step overwrote an earlier observation; copy the simulator's buffers")
    changed = differing(*ends)
    expect(not changed, f"looking after each action changes the outcome ({changed}); observing must change nothing")


def partial_reset(probe: Probe) -> None:
    need(probe.repeatable and probe.env.slots > 1, "seeding and two slots")
    ends = []
    for interrupted in (False, True):
        probe.env.reset([0, 1], [probe.episode(0), probe.episode(1)])
        step = probe.step(probe.moving_away(2), [0, 1])
        need(not ended(step) and not ended(step, 1), "episodes of more than two actions")
        if interrupted:
            probe.start(2, slot=1)
        ends.append(probe.step(probe.moving_away(2), [0, 1]).observation.on_host().take([0]))
    changed = differing(*ends)
    expect(not changed, f"resetting one slot disturbs another ({changed})")


def stepping_apart(probe: Probe) -> None:
    need(probe.repeatable and probe.env.slots > 1, "seeding and two slots")
    probe.start()
    alone = probe.run(probe.moving_away(3))
    probe.env.reset([0, 1], [probe.episode(0), probe.episode(1)])
    probe.run(probe.moving_away(3, side=-1), slot=1)
    changed = differing(alone, probe.run(probe.moving_away(3)))
    expect(not changed, f"stepping one slot disturbs another ({changed}); slots must share nothing that changes")


def last_observation(probe: Probe) -> None:
    """An episode's last observation must be from before any automatic reset.

    The expert plays if there is one, since many simulators reset themselves at a success.
    """
    seen, taken = _whole_episode(probe)
    need(len(seen) > 3, "episodes of more than two actions")
    moves = [distances(seen[time], seen[time + 1]) for time in range(len(seen) - 1)]
    from_start = distances(seen[0], seen[-1])
    for name, jump in moves[-1].items():
        usual = 1.5 * max(1.0, *(move[name] for move in moves[:-1]))  # a last release is as quick as the grasp was
        expect(
            jump <= usual or jump <= from_start[name],
            f"{name} jumps back at the episode's end; return what was seen before the simulator reset itself",
        )
    if not probe.repeatable:
        return
    # Again in one chunk that is too long, beside a slot that started later and so goes on.
    probe.start()
    probe.step(taken[:1])
    actions = np.stack([np.concatenate([taken[1:], probe.moving_away(2, side=-1)])] * min(probe.env.slots, 2))
    if len(actions) > 1:
        probe.start(1, slot=1)
    step = probe.env.step(range(len(actions)), actions)
    expect(step.steps[0] == len(taken) - 1 and ended(step), "a chunk does not stop where its episode ends")
    changed = differing(seen[-1], step.observation.on_host().take([0]))
    expect(not changed, f"where an episode ends within a chunk, its last observation is another ({changed})")


def upright_images(probe: Probe) -> None:
    """While the tool rises, the image must flow upwards, by Lucas and Kanade's estimate over the whole frame."""
    need(probe.steerable and "scene" in probe.spec.cameras, "Cartesian motion and a scene camera")
    frames = [probe.start().images["scene"][0]]
    for _ in range(5):
        step = probe.step(probe.actions(1, (0, 0, 0.6)))
        frames.append(step.observation.on_host().images["scene"][0])
        if ended(step):
            break
    blur = max(1.0, len(frames[0]) / 64)
    smooth = gaussian_filter(np.array(frames, np.float32), (0, blur, blur, 0))
    upwards = (np.diff(smooth, axis=0) * np.gradient(smooth[1:] + smooth[:-1], axis=1)).sum()
    expect(upwards != 0, "the scene camera shows no change while the tool rises")
    expect(upwards > 0, "the tool sinks in the scene camera while it rises; the frames are upside down")


def translation(probe: Probe) -> None:
    need(probe.steerable and "eef_pos" in probe.spec.state, "Cartesian motion and eef_pos")
    part, half = probe.spec.action.coordinates[probe.position[0]], probe.spec.action.scale[1][probe.position]
    need(part.frame == "base", "actions in the base frame")
    for axis, unit in enumerate(np.eye(3)):
        before = probe.start().state["eef_pos"][0]
        moved = probe.run(probe.actions(3, (0.5 * unit).tolist())).state["eef_pos"][0] - before
        along = np.sign(part.unit or 0) * moved[axis]
        expect(_mostly(along, moved), f"+{_AXES[axis]} moves eef_pos by {moved.round(4).tolist()} m")
        reach = 1.5 * abs(part.unit or 0) * half[axis]
        expect(along < 1.5 * reach, f"+{_AXES[axis]} moves eef_pos {along:.3f} m where the spec allows {reach:.3f}")


def rotation(probe: Probe) -> None:
    need(
        probe.steerable and len(probe.rotation) == 3 and "eef_quat" in probe.spec.state, "Cartesian turns and eef_quat"
    )
    part = probe.spec.action.coordinates[probe.rotation[0]]
    need(part.frame == "base" and part.rotation != "euler_zyx", "turns about x, y and z of the base frame")
    for axis, unit in enumerate(np.eye(3)):
        before = Rotation.from_quat(probe.start().state["eef_quat"][0])
        after = Rotation.from_quat(probe.run(probe.actions(3, (0, 0, 0, *0.3 * unit))).state["eef_quat"][0])
        turned = (after * before.inv()).as_rotvec()
        expect(
            _mostly(np.sign(part.unit or 0) * turned[axis], turned),
            f"a turn about +{_AXES[axis]} turns eef_quat by {turned.round(3).tolist()} rad; its order must be xyzw",
        )


def gripper(probe: Probe) -> None:
    need(probe.has_gripper, "a gripper and finger_pos")
    widths, count = [], int(np.ceil(probe.spec.action.rate_hz / 2))
    grippers = probe.spec.action.grippers
    for commands in zip(*grippers.values(), strict=True):
        probe.start()
        actions = probe.actions(count)
        actions[:, list(grippers)] = commands
        widths.append(float(np.abs(probe.run(actions).state["finger_pos"]).sum()))
    expect(
        widths[1] < widths[0] - 1e-3,
        f"the fingers are {widths[0]:.4f} m apart after gripper_open and {widths[1]:.4f} m after gripper_close",
    )


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise ContractViolation(complaint)


def need(condition: object, what: str) -> None:
    if not condition:
        raise NotApplicableError(f"needs {what}")


def ended(step: Step, row: int = 0) -> bool:
    return bool(step.terminated[row] or step.truncated[row])


def distances(one: Observation, other: Observation) -> dict[str, float]:
    """Return the difference of each camera and state field, in units of its tolerance."""
    gaps = {}
    for role, frames in one.images.items():
        changed = np.abs(frames.astype(np.int16) - other.images[role]).max(axis=-1) > _GREY_LEVELS
        gaps[f"the {role} camera"] = float(changed.mean()) / _PIXEL_SHARE
    for name, values in one.state.items():
        gap = np.abs(values - other.state[name]).max()
        if name == "eef_quat":
            gap = min(gap, np.abs(values + other.state[name]).max())
        gaps[name] = float(gap) / _STATE_TOLERANCE
    return gaps


def differing(one: Observation, other: Observation) -> str:
    """Return the names of the cameras and state fields that differ, or "" if none does."""
    return ", ".join(name for name, gap in distances(one, other).items() if not gap <= 1)


def _whole_episode(probe: Probe) -> tuple[list[Observation], np.ndarray]:
    seen, limit = [probe.start()], probe.spec.tasks[0].max_steps
    taken = probe.actions(0)
    while True:
        try:
            actions = probe.env.expert_actions([0], 0.0)
        except InputError:
            count = _LONG_CHUNK if _SINGLE_STEPS <= len(taken) < limit - _LONG_CHUNK else 1
            actions = probe.moving_away(count) if len(taken) < 8 else probe.actions(count)
        step = probe.step(actions)
        seen.append(step.observation.on_host())
        taken = np.concatenate([taken, actions[: step.steps[0]]])
        expect(len(taken) < limit or ended(step), f"the episode goes on past its limit of {limit} actions")
        if ended(step):
            return seen, taken


def _state_only(observation: Observation) -> Observation:
    return Observation({}, observation.state, observation.instructions)


def _mostly(along: float, vector: np.ndarray) -> bool:
    """Return whether most of `vector` lies in its positive component `along`."""
    return bool(along > 1e-3 and along > 0.85 * np.linalg.norm(vector))


CHECKS = (
    *(shapes, seeding, fresh_frame, chunks, partial_reset, stepping_apart, last_observation),
    *(upright_images, translation, rotation, gripper),
)
"""In the order in which they run. `SimConfig.exemptions` and the output use their names."""
