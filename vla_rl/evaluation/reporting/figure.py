"""The learning curve as a file of its own, for a paper."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from vla_rl.evaluation.reporting.learning import UNAIDED, WITH_RESCUES, with_rescues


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
