import pytest
import torch

pytestmark = pytest.mark.lerobot


@pytest.mark.parametrize("chosen", [None, {"observation.state"}])
@pytest.mark.parametrize("mode", ["IDENTITY", "MEAN_STD", "MIN_MAX", "QUANTILES", "QUANTILE10"])
def test_the_numbers_are_exactly_lerobots_also_for_a_constant_coordinate(mode, chosen):
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.processor import NormalizerProcessorStep, TransitionKey
    from lerobot.processor.converters import create_transition

    from vla_rl_policies.lerobot.processors import Normaliser

    features = {
        "observation.state": PolicyFeature(FeatureType.STATE, (3,)),
        "observation.images.scene": PolicyFeature(FeatureType.VISUAL, (3, 4, 5)),
        "observation.images.unmeasured": PolicyFeature(FeatureType.VISUAL, (3, 4, 5)),
        "action": PolicyFeature(FeatureType.ACTION, (3,)),
    }
    generator = torch.Generator().manual_seed(0)

    def statistics():
        low, spread = torch.randn(3, generator=generator), torch.rand(3, generator=generator) * torch.arange(3)
        pairs = {("min", "max"): 3, ("q01", "q99"): 2, ("q10", "q90"): 1}
        ends = {name: low + n * spread * side for pair, n in pairs.items() for side, name in enumerate(pair)}
        return {"mean": low, "std": spread, **ends}

    step = NormalizerProcessorStep(
        features,
        dict.fromkeys(FeatureType, NormalizationMode(mode)),
        {key: statistics() for key in features if "unmeasured" not in key},
        normalize_observation_keys=chosen,
    )
    seen = {key: torch.randn(7, *each.shape, generator=generator) for key, each in features.items()}
    actions, seen["observation.other"] = seen.pop("action"), torch.ones(7, 3)
    expected, ours = step(create_transition(seen, actions)), Normaliser(step)
    torch.testing.assert_close(ours.observation(seen), expected[TransitionKey.OBSERVATION], rtol=0, atol=0)
    assert torch.equal(ours.action(actions), expected[TransitionKey.ACTION])
