"""Giving observations the past that a policy asks for."""

from dataclasses import replace

from vla_rl.contracts import Observation, Step


def begin_history(first: Observation, history: int) -> Observation:
    return replace(first, earlier=(first,) * (history - 1))


def extend_history(before: Observation, step: Step) -> Observation:
    """The observation of `step`, with as long a past as `before` has. The step's trails must be as long."""
    if not before.earlier:
        return step.observation
    past, rows = (*before.earlier, replace(before, earlier=())), []
    for row, trail in enumerate(step.trails):
        moments = [each.take([row]) for each in past] + [trail.take([time]) for time in range(len(trail))]
        rows.append(replace(moments[-1], earlier=tuple(moments[-len(past) : -1])))
    return Observation.concat(rows)
