"""Checks of how episodes start, go on and end."""

import numpy as np

from vla_rl.conformance.probe import Probe, differing, distances, ended, expect, need
from vla_rl.contracts import InputError, Observation

_SINGLE_STEPS, _LONG_CHUNK = 40, 20  # a long episode is watched closely at first, then rests


def shapes(probe: Probe) -> None:
    spec, slots = probe.spec, list(range(min(probe.env.slots, 2)))[::-1]
    first = probe.env.reset(slots, [probe.episode(slot) for slot in slots])
    step = probe.step(probe.away(2), slots)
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


def seeding(probe: Probe) -> None:
    first, after = probe.start(0), probe.run(probe.away(4))
    slot = probe.env.slots - 1
    other = probe.start(1, slot)
    probe.run(probe.away(4, side=-1), slot=slot)
    # Only the state: a frame that differs by itself is stale, which `fresh_frame` names.
    changed = differing(_blind(first), _blind(probe.start(0, slot)))
    expect(not changed, f"an episode starts otherwise after another one ({changed}); seed all from its start_seed")
    changed = differing(after, probe.run(probe.away(4), slot=slot))
    expect(not changed, f"the same actions lead elsewhere the second time ({changed}); reset the controller too")
    expect(differing(first, other), "two episodes start alike; draw the start from the episode's start_seed")


def fresh_frame(probe: Probe) -> None:
    need(probe.spec.cameras, "a camera")
    probe.start()
    starts = []
    for side in (1, -1):
        before = probe.run(probe.away(6, side))
        starts.append(probe.start())
        stale = all(np.array_equal(frames, starts[-1].images[role]) for role, frames in before.images.items())
        expect(not stale, "the frames after a reset are those from before it; draw again after resetting")
    if probe.repeatable:
        changed = differing(*(Observation(start.images, {}, start.instructions) for start in starts))
        expect(not changed, f"after a reset, {changed} still shows the episode before; update poses, then draw")


def chunks(probe: Probe) -> None:
    need(probe.repeatable, "seeding")
    ends = []
    for chunk in (4, 1):
        first = probe.start()
        kept = first.take([0])
        ends.append(probe.run(probe.away(4), chunk))
        expect(not differing(first, kept), "a step overwrote an earlier observation; copy the simulator's buffers")
    changed = differing(*ends)
    expect(not changed, f"looking after each action changes the outcome ({changed}); observing must change nothing")


def partial_reset(probe: Probe) -> None:
    need(probe.repeatable and probe.env.slots > 1, "seeding and two slots")
    ends = []
    for interrupted in (False, True):
        probe.env.reset([0, 1], [probe.episode(0), probe.episode(1)])
        step = probe.step(probe.away(2), [0, 1])
        need(not ended(step) and not ended(step, 1), "episodes of more than two actions")
        if interrupted:
            probe.start(2, slot=1)
        ends.append(probe.step(probe.away(2), [0, 1]).observation.on_host().take([0]))
    changed = differing(*ends)
    expect(not changed, f"resetting one slot disturbs another ({changed})")


def stepping_apart(probe: Probe) -> None:
    need(probe.repeatable and probe.env.slots > 1, "seeding and two slots")
    probe.start()
    alone = probe.run(probe.away(3))
    probe.env.reset([0, 1], [probe.episode(0), probe.episode(1)])
    probe.run(probe.away(3, side=-1), slot=1)
    changed = differing(alone, probe.run(probe.away(3)))
    expect(not changed, f"stepping one slot disturbs another ({changed}); slots must share nothing that changes")


def last_observation(probe: Probe) -> None:
    """The episode is played to its end: by the expert if there is one, since successes often reset a simulator."""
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
    actions = np.stack([np.concatenate([taken[1:], probe.away(2, side=-1)])] * min(probe.env.slots, 2))
    if len(actions) > 1:
        probe.start(1, slot=1)
    step = probe.env.step(range(len(actions)), actions)
    expect(step.steps[0] == len(taken) - 1 and ended(step), "a chunk does not stop where its episode ends")
    changed = differing(seen[-1], step.observation.on_host().take([0]))
    expect(not changed, f"where an episode ends within a chunk, its last observation is another ({changed})")


def _whole_episode(probe: Probe) -> tuple[list[Observation], np.ndarray]:
    seen, limit = [probe.start()], probe.spec.tasks[0].max_steps
    taken = probe.actions(0)
    while True:
        try:
            actions = probe.env.expert_actions([0], 0.0)
        except InputError:
            count = _LONG_CHUNK if _SINGLE_STEPS <= len(taken) < limit - _LONG_CHUNK else 1
            actions = probe.away(count) if len(taken) < 8 else probe.actions(count)
        step = probe.step(actions)
        seen.append(step.observation.on_host())
        taken = np.concatenate([taken, actions[: step.steps[0]]])
        expect(len(taken) < limit or ended(step), f"the episode goes on past its limit of {limit} actions")
        if ended(step):
            return seen, taken


def _blind(observation: Observation) -> Observation:
    return Observation({}, observation.state, observation.instructions)
