"""`vla-rl classifier`."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
import torch

from vla_rl.algorithms.classifier import ClassifierTraining
from vla_rl.commands.keywords import takes_keywords
from vla_rl.config.groups import compose_groups
from vla_rl.config.sections import ResumableRunConfig
from vla_rl.config.settings import load_settings, to_values
from vla_rl.contracts import Env, Episode, InputError, SimConfig
from vla_rl.data.config import ExpertConfig
from vla_rl.distributed.device import choose_device
from vla_rl.distributed.group import SINGLE_RANK
from vla_rl.evaluation.evaluate import AgentPlayer
from vla_rl.policy import Agent, PolicyConfig
from vla_rl.rewards.classifier import FOLDER, Classifier, ClassifierNetwork
from vla_rl.rewards.label_files import read_labels
from vla_rl.rewards.labels import (
    ClassifierConfig,
    Labelled,
    Labels,
    LabelsConfig,
    choose_inputs,
    labelling_plan,
    plan_for_scarce,
    play_labels,
    split,
)
from vla_rl.rewards.quality import Rate, best_threshold, draw_mistakes, other_task_rate, rates
from vla_rl.rollout.play import Player
from vla_rl.rollout.recording import Expert
from vla_rl.runs.folder import RunFolder, Summary
from vla_rl.runs.job import Job, Values, open_run
from vla_rl.runs.progress import Display
from vla_rl.sampling.base import SamplerConfig
from vla_rl.sampling.deployment import deploy
from vla_rl.stop import Stop
from vla_rl.storage import read_json, write_json
from vla_rl.training.loop import LearnerRank
from vla_rl.training.supervised import SupervisedRun

_SHOWN = {
    "precision": "Precision",
    "recall": "Recall",
    "false_positive_frames": "Failure frames accepted",
    "false_positive_episodes": "Episodes with such a frame",
    "rewarded_failures": "Failed episodes with such a frame",
    "other_task_accepted": "Successes accepted for another task",
}
_GRACE_S = 20.0  # for the running step to end after a signal
_PLAYING = ("sim", "expert", "policy", "sampler")
_ENOUGH_TO_SCORE = 0.2  # the share of a policy's episodes that must succeed for val and test to hold only its own
_EXPERT_ALONE = (
    "Only the scripted expert played, so the classifier has not seen a policy's near misses, and RL may learn to make "
    "them. Before it rewards a policy, train it again with that policy= or policy.path=."
)
_SCARCE = (
    "{label} succeeded in only {solved} of {played} episodes{help}. If that is not the policy to improve, name that "
    "one with policy= or policy.path=: RL exploits the near misses that a classifier has not seen."
)


@dataclass(kw_only=True)
class ClassifierSettings:
    labels: LabelsConfig
    classifier: ClassifierConfig
    run: ResumableRunConfig
    seed: int = 0
    device: str = "auto"


@dataclass(kw_only=True)
class PlayedLabelSettings(ClassifierSettings):
    sim: SimConfig
    policy: PolicyConfig
    sampler: SamplerConfig
    expert: ExpertConfig

    def unused_keys(self) -> dict[str, str]:
        if self.labels.path is not None:
            return dict.fromkeys(_PLAYING, "the labels come from labels.path")
        return dict.fromkeys(("policy", "sampler"), "labels.actor is expert") if self.labels.actor == "expert" else {}


@dataclass(frozen=True)
class ClassifierSummary(Summary):
    """`rates` are those of `summary.json`, such as `precision`. One with nothing to count is None."""

    rates: Mapping[str, Rate | None] = field(default_factory=dict)


@takes_keywords
def classifier(*arguments: str) -> ClassifierSummary:
    """Train a success classifier, and score it on held-out episodes. Takes the command line's `key=value` arguments.

    The labels are the recordings or pictures in `labels.path`, or else a simulator's verdicts on a policy's episodes.
    """
    settings, job = open_run("classifier", arguments, load, ("labels.path",))
    with job:
        run = SupervisedRun(job, job.folder.path / FOLDER)
        if not run.earlier_result():
            _train(settings, job, run)
        return _summary(job.folder)


def load(arguments: Sequence[str], stored: Values | None = None) -> tuple[ClassifierSettings, Values]:
    playing = {name: values for name, values in compose_groups({}).items() if name in _PLAYING}
    settings: ClassifierSettings = load_settings(PlayedLabelSettings, arguments, stored and playing | stored)
    values = to_values(settings)
    if settings.labels.path is not None:
        values = {name: each for name, each in values.items() if name not in _PLAYING}
    return settings, values


def _train(settings: ClassifierSettings, job: Job, run: SupervisedRun) -> None:
    folder, device = job.folder, choose_device(settings.device)
    display, config = Display(), settings.classifier
    if settings.labels.path is None and isinstance(settings, PlayedLabelSettings):
        labels = _play(settings, device, display)
    else:
        labels = read_labels(settings.labels, config)
    parts = split(labels.episodes, config, settings.seed)
    parts["train"] += labels.for_training
    run.check(
        {"labels": _fingerprint([*labels.episodes, *labels.for_training], with_frames=settings.labels.path is not None)}
    )
    sizes = {name: _size(part) for name, part in parts.items()}
    display.say(f"Training a success classifier on {', '.join(labels.inputs.cameras)} in {folder.path}", "bold")
    for name, size in sizes.items():
        display.say("{}: {episodes} episodes, {frames} frames, {successes} of them successes".format(name, **size))
    display.note(*labels.notes)

    network = ClassifierNetwork(labels.inputs, settings.seed).to(device)
    fit = ClassifierTraining(network, parts["train"], labels.inputs, config, settings.seed)
    stop = Stop()
    with stop.on_signals(_GRACE_S, display.say):
        run.run(LearnerRank(fit, SINGLE_RANK, stop), config.steps, device, display, "Training", stop)

    trained, val, test = Classifier(labels.inputs, network), parts["val"], parts["test"]
    threshold = best_threshold(
        np.concatenate([trained.probabilities(episode.frames) for episode in val]),
        np.concatenate([episode.success for episode in val]),
    )
    trained = replace(trained, threshold=threshold)
    trained.save(folder.path / FOLDER)

    probabilities = [trained.probabilities(episode.frames) for episode in test]
    found = rates(test, [each > threshold for each in probabilities])
    found["other_task_accepted"] = other_task_rate(trained, test) if config.exclusive_tasks else None
    draw_mistakes(folder.path / "mistakes.png", test, probabilities, threshold)
    display.say(f"On the test episodes, at a threshold of {threshold:.4g}:")
    for name, rate in found.items():
        if rate is not None or name == "precision":
            display.say(f"  {_SHOWN[name]}: {rate or 'no frame was accepted'}")
    display.say(f"Mistakes: {folder.path / 'mistakes.png'}\nUse it with reward.path={folder.path}")

    scores = {name: rate and asdict(rate) for name, rate in found.items()}
    facts = {"threshold": threshold, "parts": sizes, "caveats": [*labels.notes, *run.caveats]}
    write_json(folder.summary, {"wall_s": round(job.wall_s(), 1), **scores, **facts})
    run.close()


def _play(settings: PlayedLabelSettings, device: torch.device, display: Display) -> Labels:
    """RL finds the near misses of the policy that it improves, so that policy plays."""
    spec, config, seed = settings.sim.spec(), settings.labels, settings.seed
    instructions = [task.instruction for task in spec.tasks]
    inputs = choose_inputs(settings.classifier, spec.cameras, dict(spec.state), instructions)
    plan = labelling_plan(spec, config.episodes, seed)
    with settings.sim.open() as env:

        def label(actor: Player, episodes: Sequence[Episode], disturbed: float) -> list[Labelled]:
            with display.episodes("Labelling", len(episodes)) as count:
                return play_labels(env, actor, inputs, episodes, disturbed, seed, count)

        expert = Expert(env, settings.expert.imperfection)
        if (agent := _agent(settings, env, device)) is None:
            return Labels(inputs, label(expert, plan, config.disturbed), (*spec.caveats, _EXPERT_ALONE))
        display.say(f"Labelling {len(plan)} episodes of {agent.label}.")
        display.note(*agent.caveats)
        episodes = label(AgentPlayer(agent), plan, config.disturbed)
        further = plan_for_scarce(plan, episodes)
        added = label(expert, further, 0.0) if further and _has_expert(env, further[0]) else []

    if (solved := sum(bool(each.success.any()) for each in episodes)) >= _ENOUGH_TO_SCORE * len(plan):
        if added:
            display.say(f"The scripted expert played {len(added)} more, which are only trained on.")
        return Labels(inputs, episodes, spec.caveats, for_training=added)
    helped = f", so the scripted expert played {len(added)} more" if added else ""
    note = _SCARCE.format(label=agent.label, solved=solved, played=len(plan), help=helped)
    return Labels(inputs, episodes + added, (*spec.caveats, note))


def _agent(settings: PlayedLabelSettings, env: Env, device: torch.device) -> Agent | None:
    """None: the expert is to play, as it does where no policy is named and the default one does not fit."""
    if settings.labels.actor == "expert":
        return None
    try:
        return deploy(settings.policy.load(env.spec, device), settings.sampler)
    except InputError:
        if settings.policy != load_settings(PlayedLabelSettings, []).policy:
            raise
        return None


def _has_expert(env: Env, episode: Episode) -> bool:
    env.reset([0], [episode])
    try:
        env.expert_actions([0], 0.0)
    except InputError:
        return False
    return True


def _fingerprint(episodes: Sequence[Labelled], with_frames: bool) -> str:
    """A simulator's frames are left out: played again in other batches, they may round otherwise."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(episode.instruction.encode() + episode.success.tobytes())
        for frames in episode.frames.images.values() if with_frames else ():
            digest.update(np.ascontiguousarray(frames).data)
    return digest.hexdigest()


def _summary(folder: RunFolder) -> ClassifierSummary:
    stored = read_json(folder.summary, "wall_s", *_SHOWN)
    found = {name: stored[name] and Rate(**stored[name] | {"ci95": tuple(stored[name]["ci95"])}) for name in _SHOWN}
    return ClassifierSummary(folder.path, stored["wall_s"], rates=found)


def _size(episodes: Sequence[Labelled]) -> dict[str, int]:
    success = np.concatenate([episode.success for episode in episodes])
    return {"episodes": len(episodes), "frames": len(success), "successes": int(success.sum())}
