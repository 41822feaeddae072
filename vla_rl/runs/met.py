"""The start states that a trained policy has met."""

from vla_rl.data.exposure import demonstrated
from vla_rl.data.reading import read_demonstrations
from vla_rl.evaluation.plans import evaluation_plan, training_plan
from vla_rl.policy.exposure import Exposure
from vla_rl.policy.trained_in import read_exposure
from vla_rl.runs.settings import Learning


def given_exposure(settings: Learning) -> Exposure:
    """What the starting policy and the demonstrations have met."""
    data = settings.demonstrations
    return read_exposure(settings.policy) | (demonstrated(data, read_demonstrations(data)) if data else Exposure())


def own_exposure(settings: Learning) -> Exposure:
    """What exploring and validating add."""
    spec = settings.place.spec()
    episodes = training_plan(spec, settings.seed, range(len(spec.tasks)))
    episodes += evaluation_plan(spec, "val", min(settings.val.episodes, 1))
    return Exposure.of(spec, episodes)
