"""What `metrics.jsonl` tells: learning curves, the optimiser's health, and where the time went."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from vla_rl.reports.charts import Chart, Point, Series, chart
from vla_rl.reports.results import Results

UNAIDED, WITH_RESCUES = "train, unaided", "train, with a person's help"
_ACTIONS = "Actions spent on learning"
# A metric's title, how to read it, and whether it is a share. A run shows those that it logged.
_HEALTH = {
    "kl": ("KL per update", "From the policy that explored. A spike means too large a step.", False),
    "stopping_kl": ("KL that ended an update", "Of the minibatch that passed algo.target_kl.", False),
    "clipped": ("Ratios clipped", "A large share wastes the batch.", True),
    "start_kl": ("KL from the start", "How far the policy has moved in all.", False),
    "entropy": ("Entropy", "A collapse ends exploration.", False),
    "grad_norm": ("Gradient norm", "Before clipping.", False),
    "learning_rate": ("Learning rate", "Of the policy.", False),
    "likelihood_gap": ("Likelihood gap", "Learner against rollout, in nats. It should be near 0.", False),
    "value_loss": ("Critic's loss", "It may rise as rewards appear, but should not diverge.", False),
    "explained_variance": ("Explained variance", "1 is a perfect critic; 0 is no better than the mean.", False),
    "groups_kept": ("Groups kept", "Groups whose episodes all end alike teach nothing.", False),
    "value": ("Critics' target", "Growth beyond the largest return is overestimation.", False),
    "correction": ("Residual's size", "RMS share of its bounds. Near 100% it is saturated.", True),
    "base_success": ("Base's success", "In all the train episodes that it has played alone.", True),
    "returns_to_base": ("Returns to the base", "Each follows a clear fall below it.", False),
    "affine_offset": ("Constant offset", "The largest that is deployed, as a share of its bound.", True),
    "affine_gain": ("Constant gain", "The deployed factor on the base's motion.", False),
    "affine_damping": ("Constant damping", "The deployed share of the last action that is taken off.", False),
    "critic_skill": ("Critics' skill", "A z-score. The actor waits until it reaches algo.critic_skill.", False),
    "actor_deployed": ("Actor deployed", "1 while the policy includes the residual's network.", False),
    "temperature": ("Temperature", "The weight of entropy.", False),
    "updates_behind": ("Updates behind", "How far the learner lags the robot.", False),
    "intervened": ("Steps by a person", "It should fall as the policy improves.", True),
    "diverged": ("Diverged episodes", "The simulation blew up, which counts as a failure.", False),
    "reward_precision": ("Reward's precision", "A fall means that the policy fools the classifier.", True),
    "reward_recall": ("Reward's recall", "The share of true successes that were rewarded.", True),
}
_PHASES = {"simulate": "Environment", "infer": "Policy inference", "update": "Updates", "validate": "Validation"}


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    share: float


def curves(results: Results) -> list[Chart]:
    """The main one first."""
    helped = with_rescues(results.metrics)
    success = [
        Series(UNAIDED if helped else "train, while exploring", _points(results, "success"), "quiet"),
        Series("val", _validation(results)),
        Series(WITH_RESCUES, helped, "helped"),
    ]
    reward = _points(results, "reward")
    reward = [] if reward == _points(results, "success") else reward  # as with a sparse reward
    loss = [Series("", [(row["step"], row["loss"]) for row in results.metrics if "loss" in row])]
    found = [
        chart("Success", "", _ACTIONS, success, share=True) if _points(results, "success") else None,
        chart("Reward", "Mean of an exploring episode.", _ACTIONS, [Series("", reward)]),
        chart("Episode length", "Mean, while exploring.", _ACTIONS, [Series("", _points(results, "episode_steps"))]),
        chart("Imitation loss", "On the demonstrations that it trains on.", "Steps", loss),
    ]
    return [each for each in found if each]


def with_rescues(metrics: Sequence[Mapping[str, Any]]) -> list[Point]:
    """Success in train episodes, with those counted that a person helped in. Empty if nobody did."""
    if not any("assisted_success" in row for row in metrics):
        return []
    return [(row["env_steps"], row["success"] + row.get("assisted_success", 0.0)) for row in metrics]


def health(results: Results) -> list[Chart]:
    found = (
        chart(title, about, _ACTIONS, [Series("", _points(results, name))], share)
        for name, (title, about, share) in _HEALTH.items()
    )
    return [each for each in found if each]


def phases(results: Results) -> list[Phase]:
    """Empty where the run does not time its phases."""
    names = dict.fromkeys(name for row in results.metrics for name in row if name.endswith("_s") and name != "wall_s")
    spent = {_PHASES.get(name[:-2], name[:-2]): sum(row.get(name, 0) for row in results.metrics) for name in names}
    if spent:
        spent["Start-up and tests"] = max(0.0, results.summary["wall_s"] - sum(spent.values()))
    return [Phase(name, seconds, seconds / (sum(spent.values()) or 1)) for name, seconds in spent.items()]


def _points(results: Results, name: str) -> list[Point]:
    return [
        (row["env_steps"], row[name]) for row in results.metrics if row.get(name) is not None and "env_steps" in row
    ]


def _validation(results: Results) -> list[Point]:
    start = results.summary.get("start_val")
    return [*([] if start is None else [(0, start)]), *_points(results, "val_success")]


def learning_curve(metrics: Sequence[Mapping[str, Any]], start_val: float | None) -> bytes:
    """SVG of success against the actions spent on learning."""
    figure = Figure(figsize=(7.5, 3.3), layout="constrained")
    axes = figure.subplots()
    exploring = [(row["env_steps"], row["success"]) for row in metrics]
    validated = [] if start_val is None else [(0, start_val)]
    validated += [(row["env_steps"], row["val_success"]) for row in metrics if "val_success" in row]
    marker = "." if len(exploring) < 20 else None
    label = UNAIDED if (helped := with_rescues(metrics)) else "train, while exploring"
    axes.plot(*zip(*exploring, strict=True), color="#9aa5b1", marker=marker, label=label)
    if helped:
        axes.plot(*zip(*helped, strict=True), color="#d9822b", marker=marker, linestyle="--", label=WITH_RESCUES)
    if validated:
        axes.plot(*zip(*validated, strict=True), color="#1565c0", marker="o", markersize=4, label="val")
    axes.set(xlabel="Actions spent on learning", ylabel="Success", ylim=(-0.02, 1.02))
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1.0))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
