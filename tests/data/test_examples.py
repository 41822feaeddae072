import tracemalloc
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.data import layouts, script
from vla_rl.algorithms.sft import SFTConfig, fit
from vla_rl.contracts import Observation, RunError
from vla_rl.data.demonstration import Demonstration
from vla_rl.data.examples import supply_examples
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, NoiseSchedule, RegressionPolicy, TokenPolicy

ROOMY, PICTURES_ONLY, TIGHT = 10**9, 10**6, 10**5


@dataclass(frozen=True)
class Seen(Batch):
    greys: torch.Tensor  # [B, history], oldest first
    x: torch.Tensor  # likewise
    bulk: torch.Tensor


class Probe:
    """Encodes what it was shown. Its head is a table of `bins` outputs, scaled in `condition`."""

    horizon, width, bins, encoded, bulk = 3, 1, 4, 0, 20_000
    schedule = NoiseSchedule((0.9, 0.5, 0.1), (2, 1, 0), (0.5, 0.9, 1.0))

    def __init__(self, history=1, lead=0):
        super().__init__()
        self.history, self.lead = history, lead
        self.table, self.gain = (torch.nn.Parameter(each) for each in (torch.zeros(3, 1, 4), torch.ones(1)))

    def encode(self, observation):
        self.encoded += len(observation)
        moments = (*observation.earlier, observation)
        greys = np.stack([each.images["scene"][:, -1, -1, 0] for each in moments], axis=1)
        x = np.stack([each.state["eef_pos"][:, 0] for each in moments], axis=1)
        return Seen(torch.tensor(greys), torch.tensor(x).float(), torch.zeros(len(x), self.bulk))

    def augment(self, encoded, generator):
        return Seen(encoded.greys, encoded.x + 0.01 * torch.randn(encoded.x.shape, generator=generator), encoded.bulk)

    def condition(self, encoded):
        return self.gain * encoded.x[:, -1:, None]

    def from_env(self, actions, context):
        assert isinstance(context, torch.Tensor), "it must be the conditioned context"
        return actions[..., :1]

    def to_tokens(self, actions):
        return (4 * actions).long().clamp(0, 3)

    def forward(self, context, *inputs):
        outputs = self.table + context[..., None] * torch.arange(1, 5)
        return outputs if isinstance(self, TokenPolicy) else outputs[..., 0] + (inputs[0] if inputs else 0)

    features = to_env = save = from_tokens = None


HEADS = {
    head: type(head.__name__, (Probe, head), {})
    for head in (FlowPolicy, DiffusionPolicy, TokenPolicy, RegressionPolicy)
}
Regression = HEADS[RegressionPolicy]


@pytest.fixture(scope="module")
def episodes(tmp_path_factory):
    return script.read(layouts.lerobot_v2(tmp_path_factory.mktemp("data")), conventions="libero").episodes


def supply(policy, episodes, budget=ROOMY, seed=0, draws=10**6):
    return supply_examples(policy, episodes, budget, draws, at_once=4, seed=seed)


def draw(supplied, count, seed=0):
    return supplied.draw(count, torch.Generator().manual_seed(seed))


def places(examples):
    """(episode, time) of each, as the script wrote them into the state."""
    return [divmod(round(100 * x), 100) for x in examples.encoded.x[:, -1].tolist()]


@pytest.mark.parametrize(("budget", "how"), [(ROOMY, "encoded once"), (1_300_000, "streamed"), (TIGHT, "streamed")])
def test_an_example_holds_its_history_and_the_actions_around_it_wherever_it_comes_from(episodes, budget, how):
    supplied = supply(Regression(history=3, lead=1), episodes, budget)
    examples = draw(supplied, 150)
    assert supplied.how.startswith(how) and len(set(places(examples))) == 18
    for row, (number, time) in enumerate(places(examples)):
        length, past = script.LENGTHS[number], np.maximum([time - 2, time - 1, time], 0)
        assert examples.encoded.greys[row].tolist() == (30 + 25 * past).tolist()
        assert examples.encoded.x[row].tolist() == pytest.approx(number + 0.01 * past)
        around = [max(time - 1, 0), time, min(time + 1, length - 1)]
        assert np.array_equal(examples.actions[row], script.actions(number, length)[around])
        assert examples.demonstrated[row].tolist() == [time > 0, True, time < length - 1]


def test_examples_that_fit_are_encoded_once_and_pictures_that_fit_give_the_same_batches(episodes):
    once, often = Regression(), Regression()
    cached, fresh = draw(supply(once, episodes), 100), draw(supply(often, episodes, PICTURES_ONLY), 100)
    assert (once.encoded, often.encoded) == (18, 101)
    assert all(torch.equal(*pair) for pair in zip(cached.tensors(), fresh.tensors(), strict=True))


def test_a_short_run_encodes_only_what_it_draws(episodes):
    draw(supply(policy := Regression(), episodes, draws=4), 4)
    assert policy.encoded == 5


def test_a_stream_follows_the_seed_and_visits_every_example_equally_often(episodes):
    first, again, other = (places(draw(supply(Regression(), episodes, TIGHT, seed), 180)) for seed in (0, 0, 1))
    assert first == again != other
    assert len(counts := Counter(first)) == 18 and set(counts.values()) <= {9, 10, 11}


def test_memory_stays_near_the_budget_on_a_dataset_forty_times_larger():
    def frames():
        return (np.zeros((128, 128, 3), np.uint8) for _ in range(400))

    unseen = Observation({}, {"eef_pos": np.zeros((400, 3))}, ("",) * 400)
    episodes, budget = [Demonstration("", unseen, np.zeros((400, 7), np.float32), {"scene": frames})] * 4, 2 * 10**6
    tracemalloc.start()  # it sees NumPy's arrays
    supplied = supply(Regression(history=2), episodes, budget)
    for seed in range(60):
        draw(supplied, 32, seed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert budget / 4 < peak < 2 * budget


@pytest.mark.parametrize("head", HEADS)
def test_micro_batches_change_neither_the_losses_nor_the_weights(episodes, head):
    results = []
    for micro_batch in (None, 3):
        policy = HEADS[head](lead=1)
        config = SFTConfig(steps=5, batch_size=8, micro_batch=micro_batch, learning_rate=0.05, token_spread=0.5)
        losses = list(fit(policy, supply(policy, episodes, TIGHT), config, seed=0))
        results.append([*losses, *policy.table.flatten().tolist(), policy.gain.item()])
    assert results[0] == pytest.approx(results[1], abs=1e-5)
    assert policy.gain.item() != pytest.approx(1, abs=0.02), "the gradient reaches what `condition` trains"


def steady(actions):
    unseen = Observation({}, {"eef_pos": np.zeros((len(actions), 3))}, ("",) * len(actions))
    frames = {"scene": lambda: iter(np.zeros((len(actions), 1, 1, 3), np.uint8))}
    return [Demonstration("", unseen, np.float32(actions)[:, None], frames)]


def test_actions_beyond_the_ends_teach_nothing():
    """The L1 loss finds medians: 0.2 before, 0.6 at and 1.0 after the observation. Repeating the ends would not."""
    policy = Regression(lead=1)
    episodes = steady([0.2, 1.0]) + 3 * steady([0.6])
    list(
        fit(
            policy, supply(policy, episodes), SFTConfig(steps=200, batch_size=32, learning_rate=0.03, weight_decay=0), 0
        )
    )
    assert policy.table[:, 0, 0].tolist() == pytest.approx([0.2, 0.6, 1.0], abs=0.03)


def test_a_loss_that_is_not_finite_stops_the_run():
    policy = Regression()
    with pytest.raises(RunError, match="step 0 is not finite"):
        list(fit(policy, supply(policy, steady([np.inf])), SFTConfig(steps=2, batch_size=2), 0))
