"""The start states that a trained policy has met."""

from collections.abc import Sequence

from vla_rl.data.exposure import demonstrated
from vla_rl.data.reading import read_demonstrations
from vla_rl.evaluation.plans import SuitePlan, evaluation_plan, training_plan
from vla_rl.evaluation.starts import checked_overlap, worst
from vla_rl.policy.exposure import Exposure, Overlap
from vla_rl.policy.trained_in import read_exposure
from vla_rl.runs.players import Players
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


def tested_overlap(exposure: Exposure, settings: Learning, suites: Sequence[SuitePlan], players: Players) -> Overlap:
    """Whether a policy with this exposure has met the starts of the run's tests."""
    pairs = zip(settings.place.by_suite(), suites, strict=True)
    return worst(checked_overlap(exposure, sim, suite, players.start_digests) for sim, suite in pairs)
