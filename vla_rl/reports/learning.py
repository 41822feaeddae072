"""The charts of `metrics.jsonl`: learning curves, the optimiser's health, other metrics, and where the time went.

Any column may be missing from any row. An iteration that played no episode has no `success`, for example.
"""

import io
from dataclasses import dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from vla_rl.reports.charts import Chart, Point, Series, chart
from vla_rl.reports.formatting import one_line
from vla_rl.reports.results import RunResults, is_finite_number

MOST_OTHER_CHARTS = 24

# Each column's title, how to read it, and whether it is a share. A run shows those that it logged.
_HEALTH = {
    "kl": ("KL per update", "From the policy that explored. A spike means too large a step.", False),
    "stopping_kl": ("KL that ended an update", "Of the minibatch that passed algo.target_kl.", False),
    "clipped": ("Ratios clipped", "A large share wastes the batch.", True),
    "start_kl": ("KL from the start", "How far the policy has moved in all.", False),
    "entropy": ("Entropy", "A collapse ends exploration.", False),
    "policy_loss": ("Policy's loss", "Its level says little, since the data change with the policy.", False),
    "grad_norm": ("Gradient norm", "Before clipping.", False),
    "learning_rate": ("Learning rate", "Of the policy.", False),
    "likelihood_gap": ("Likelihood gap", "Learner against rollout, in nats. It should be near 0.", False),
    "value_loss": ("Critic's loss", "It may rise as rewards appear, but should not diverge.", False),
    "explained_variance": ("Explained variance", "1 is a perfect critic; 0 is no better than the mean.", False),
    "groups_kept": ("Groups kept", "Groups whose episodes all end alike teach nothing.", False),
    "value": ("Critics' target", "Growth beyond the largest return is overestimation.", False),
    "advantage_spread": (
        "Spread of Q in a group",
        "What the critics think that the choice of a chunk is worth.",
        False,
    ),
    "proxy_loss": ("Proxy's loss", "How far the critics' stand-in for the policy is from its samples.", False),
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
_PHASES = {
    "simulate_s": "Environment",
    "infer_s": "Policy inference",
    "update_s": "Updates",
    "validate_s": "Validation",
}
_IN_CURVES = {"success", "assisted_success", "val_success", "reward", "val_return", "episode_steps"}
# Counters that say nothing about learning, and get no chart.
_BOOKKEEPING = {
    *("iteration", "env_steps", "episodes", "wall_s", "robot_minutes", "restarts", "kept_contexts"),
    *("policy_steps", "skipped_steps", "updates", "replay_steps", "groups_played", "window_steps"),
}
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "quiet": {"color": "#9aa5b1"},
    "helped": {"color": "#d9822b", "linestyle": "--"},
    "main": {"color": "#1565c0", "marker": "o", "markersize": 4},
}


@dataclass(frozen=True)
class Phase:
    name: str
    seconds: float
    share: float  # of the run's time


class MetricCharts:
    """The charts of one run, which all have the same x axis."""

    def __init__(self, results: RunResults) -> None:
        self._results, self._rows = results, results.metrics
        self._supervised = "sft" in results.settings
        if self._supervised and all("step" in row for row in self._rows):
            self._x, self._x_label = "step", "Steps"
        elif all(row.get("env_steps") and row.get("episodes") != 0 for row in self._rows):
            self._x, self._x_label = "env_steps", "Actions spent on learning"
        else:  # iterations that spent no action would all fall on one point
            self._x, self._x_label = "iteration", "Iterations"

    def curves(self) -> list[Chart]:
        """Return the learning curves, with the main one first: success, unless no episode ever succeeded."""
        success = self._chart("Success", "", self._success(), share=True)
        reward = self._chart("Reward", "Mean of an exploring episode.", [Series("", self.rewards())])
        val_return = self._chart("Return on val", "Mean of an episode.", [Series("", self._val_returns())])
        length = self._chart("Episode length", "Mean, while exploring.", [Series("", self._points("episode_steps"))])
        loss = self._chart("Imitation loss", "On the demonstrations that it trains on.", [Series("", self.losses())])
        if any(y for series in self._success() for _, y in series.points):
            ordered = [success, reward, val_return, length, loss]
        else:
            ordered = [reward, val_return, success, length, loss]
        return [each for each in ordered if each]

    def health(self) -> list[Chart]:
        found = (
            self._chart(title, f"{column}: {about}", [Series("", self._points(column))], share)
            for column, (title, about, share) in _HEALTH.items()
        )
        return [each for each in found if each]

    def others(self) -> tuple[list[Chart], list[str]]:
        """Return a chart for each numeric column that is shown nowhere else, and the names of those left out."""
        known = {*_IN_CURVES, *_HEALTH, *_PHASES, *_BOOKKEEPING, self._x}
        if self._supervised:
            known.add("loss")
        numeric = (name for row in self._rows for name, value in row.items() if isinstance(value, int | float))
        charts: list[Chart] = []
        left_out = []
        for column in dict.fromkeys(name for name in numeric if name not in known):
            series = [Series("", self._points(column))]
            if len(charts) < MOST_OTHER_CHARTS and (drawn := self._chart(one_line(column), "", series)):
                charts.append(drawn)
            else:
                left_out.append(one_line(column))
        return charts, left_out

    def phases(self) -> list[Phase]:
        """Return the time spent in each phase, or nothing if the run does not time its phases."""
        timed = {name: points for column, name in _PHASES.items() if (points := self._points(column))}
        spent = {name: sum(seconds for _, seconds in points) for name, points in timed.items()}
        if spent:
            spent["Start-up and tests"] = max(0.0, self._results.summary["wall_s"] - sum(spent.values()))
        return [Phase(name, seconds, seconds / (sum(spent.values()) or 1)) for name, seconds in spent.items()]

    def rewards(self) -> list[Point]:
        """Return the mean reward while exploring, or nothing if it only repeats the success rate."""
        rewards = self._points("reward")
        return [] if rewards == self._points("success") else rewards

    def losses(self) -> list[Point]:
        """Return the imitation loss of `sft`. In any other run, `loss` is one of the `others`."""
        return self._points("loss") if self._supervised else []

    def figure(self) -> str | None:
        """Draw success, and below it any reward and return, as SVG for a paper. Return None if there is none."""
        panels = {
            "Success": self._success(),
            "Reward": [Series("train, while exploring", self.rewards(), "quiet")],
            "Return": [Series("val", self._val_returns())],
        }
        panels = {name: drawn for name, series in panels.items() if (drawn := [s for s in series if s.points])}
        if not panels:
            return None
        figure = Figure(figsize=(7.5, 1.1 + 2.2 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (name, series) in zip(column, panels.items(), strict=True):
            for each in series:
                style = {"marker": "." if len(each.points) < 20 else None, **_LINE_STYLES[each.tone]}
                axes.plot(*zip(*each.points, strict=True), label=each.label, **style)
            axes.set_ylabel(name)
            if name == "Success":
                axes.set_ylim(-0.02, 1.02)
                axes.yaxis.set_major_formatter(PercentFormatter(1.0))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.25)
            axes.legend(frameon=False)
        column[-1].set_xlabel(self._x_label)
        column[-1].set_xlim(left=0)
        column[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=True))
        column[-1].xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None})
        return svg.getvalue()

    def _success(self) -> list[Series]:
        unaided, assisted = self._points("success"), dict(self._points("assisted_success"))
        with_help = [(x, success + assisted.get(x, 0.0)) for x, success in unaided] if assisted else []
        return [
            Series("train, unaided" if assisted else "train, while exploring", unaided, "quiet"),
            Series("val", self._validated("start_val", "val_success")),
            Series("train, with a person's help", with_help, "helped"),
        ]

    def _val_returns(self) -> list[Point]:
        return self._validated("start_val_return", "val_return")

    def _validated(self, start_key: str, column: str) -> list[Point]:
        """Return the points of `column`, after the starting policy's value from the summary."""
        start, points = self._results.summary.get(start_key), self._points(column)
        return points if start is None else [(0, start), *points]

    def _points(self, column: str) -> list[Point]:
        return [
            (row[self._x], row[column]) for row in self._rows if self._x in row and is_finite_number(row.get(column))
        ]

    def _chart(self, title: str, about: str, series: list[Series], share: bool = False) -> Chart | None:
        return chart(title, about, self._x_label, series, share)
