"""Whether training made the policy worse, and what the run then tells its user."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from vla_rl.algorithms.base import AlgorithmConfig
from vla_rl.evaluation.statistics import LEVEL, chance_of_fall, paired_difference
from vla_rl.runs.folder import Row

_WINDOWS = (1, 2, 4, 8)  # of the latest iterations: a collapse shows in one, and a slow decline in several


@dataclass(frozen=True)
class Fall:
    """A fall in success from the starting policy's, which chance does not explain."""

    where: str
    start: float
    end: float


def find_fall(
    metrics: Sequence[Row], algo: AlgorithmConfig, start_val: float | None, val: float | None, per_task: int, tasks: int
) -> Fall | None:
    """Return how the policy after the iterations in `metrics` has fallen, if it has.

    If it was validated, it scored `val` on `per_task` episodes of each of so many `tasks`.
    """
    if start_val is not None and val is not None:
        if val > start_val:
            return None
        if chance_of_fall(start_val, per_task * tasks, val, per_task * tasks) < LEVEL:
            return Fall("on val", start_val, val)
    return _fall_while_exploring(metrics, algo, tasks)


def _fall_while_exploring(metrics: Sequence[Row], algo: AlgorithmConfig, tasks: int) -> Fall | None:
    """Judge by the `train` episodes of the iterations in `metrics`."""
    if algo.shifts_tasks():
        return None
    # An iteration plays before it updates, so the starting policy also played the first one that changed it.
    unchanged = 1 + next((number for number, row in enumerate(metrics) if algo.changed_policy(row)), len(metrics))
    first, later = ([row for row in rows if "success" in row] for rows in (metrics[:unchanged], metrics[unchanged:]))
    if not first or not later:
        return None
    start, windows = _pooled(first, algo), {min(size, len(later)) for size in _WINDOWS}
    for size in sorted(windows):
        end = _pooled(later[-size:], algo)
        least = max(start[0] - _unevenness(start[1], tasks), 0.0), start[1]
        most = min(end[0] + _unevenness(end[1], tasks), 1.0), end[1]
        fell = later[-1]["success"] < start[0] and most[0] < least[0]
        if fell and chance_of_fall(*least, *most) < LEVEL / len(windows):
            return Fall("while exploring", start[0], end[0])
    return None


def fall_on_test(episodes: Sequence[Row]) -> Fall | None:
    """Judge by the lines of `episodes.jsonl`. This is reported, and never chooses a policy."""
    before, after = (
        {(row["suite"], row["task"], row["index"]): row["success"] for row in episodes if row["stage"] == stage}
        for stage in ("before", "after")
    )
    if not (pairs := [(before[start], after[start]) for start in before.keys() & after.keys()]):
        return None
    change = paired_difference(pairs.count((False, True)), pairs.count((True, False)), len(pairs))
    if change.difference >= 0 or change.p is None or change.p >= LEVEL:
        return None
    start = sum(first for first, _ in pairs) / len(pairs)
    return Fall("on test", start, start + change.difference)


def describe_harm(
    fall: Fall, kept: int, is_start: bool, metrics: Sequence[Row], algo: AlgorithmConfig, sparse_reward: bool = True
) -> str:
    """`kept` is the iteration whose policy the run hands back, and `is_start` whether that one is still unchanged."""
    sentences = [f"Training did harm: success {fall.where} fell from {fall.start:.0%} to {max(fall.end, 0):.0%}."]
    if is_start:
        sentences.append("The policy kept is the starting policy, unchanged.")
    elif fall.where == "on test":
        sentences.append(f"The policy kept is still that of iteration {kept}, since test episodes never choose.")
    else:
        sentences.append(f"The policy kept is that of iteration {kept}.")
    if not sparse_reward and metrics and (last := metrics[-1]["reward"]) > (first := metrics[0]["reward"]):
        sentences.append(
            f"Meanwhile the reward rose from {first:.4g} to {last:.4g}, so it pays for something other than success. "
            "If it is a cost, check that a failure is charged for the actions that it saves."
        )
        return " ".join(sentences)
    if divergences := [row["stopping_kl"] for row in metrics if "stopping_kl" in row]:
        sentences.append(f"An update ended at a KL of {max(divergences):.3g}, beyond algo.target_kl.")
    if key := algo.learning_rate_key:
        sentences.append(f"Lower algo.{key}, which is {getattr(algo, key):g}.")
    return " ".join(sentences)


def _unevenness(episodes: int, tasks: int) -> float:
    """The most that a success rate can differ from the mean over all tasks, since the last round of them is partial."""
    extra = episodes % tasks
    return extra * (tasks - extra) / (tasks * episodes)


def _pooled(metrics: Sequence[Row], algo: AlgorithmConfig) -> tuple[float, int]:
    """Return the success rate, and the number of independent episodes behind it."""
    episodes = [row.get("episodes", algo.episodes) for row in metrics]
    group = algo.episodes_per_start()  # a group shares its start, so it counts as one episode
    return fmean([row["success"] for row in metrics], episodes), max(sum(episodes) // group, 1)
