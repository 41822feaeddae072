import threading
import tracemalloc
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from tests.data import layouts, script
from tests.toy_algorithms import fit
from vla_rl.algorithms.sft import SFTConfig
from vla_rl.contracts import ActionSpec, Camera, Conventions, InputError, Observation, RunError
from vla_rl.data import demonstration
from vla_rl.data import examples as loading
from vla_rl.data.config import DataConfig
from vla_rl.data.demonstration import Demonstration, corrupt
from vla_rl.data.examples import supply_examples
from vla_rl.data.reading import DamagedImageCounter
from vla_rl.policy import Batch, DiffusionPolicy, FlowPolicy, NoiseSchedule, RegressionPolicy, TokenPolicy
from vla_rl.policy.batch import frames_on
from vla_rl.policy.conventions import LIBERO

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
    conventions = Conventions(ActionSpec(), {"scene": Camera("scene")})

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


@pytest.fixture
def supply():
    def opened(policy, episodes, budget=ROOMY, seed=0, draws=10**6, threads=2):
        return stack.enter_context(supply_examples(policy, episodes, budget, draws, 4, seed, threads))

    with ExitStack() as stack:
        yield opened


@dataclass(frozen=True)
class Drawn(Batch):
    encoded: Batch
    actions: torch.Tensor
    demonstrated: torch.Tensor


def draw(supplied, count, seed=0):
    examples = supplied.draw(count, torch.Generator().manual_seed(seed))
    return Drawn(examples.encoded(slice(None)), examples.actions, examples.demonstrated)


def places(examples):
    """(episode, time) of each, as the script wrote them into the state."""
    return [divmod(round(100 * x), 100) for x in examples.encoded.x[:, -1].tolist()]


@pytest.mark.parametrize(("budget", "how"), [(ROOMY, "encoded once"), (1_300_000, "streamed"), (TIGHT, "streamed")])
def test_an_example_holds_its_history_and_the_actions_around_it_wherever_it_comes_from(supply, episodes, budget, how):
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


def test_examples_that_fit_are_encoded_once_and_pictures_that_fit_give_the_same_batches(supply, episodes):
    once, often = Regression(), Regression()
    cached, fresh = draw(supply(once, episodes), 100), draw(supply(often, episodes, PICTURES_ONLY), 100)
    assert (once.encoded, often.encoded) == (18, 101)
    assert all(torch.equal(*pair) for pair in zip(cached.tensors(), fresh.tensors(), strict=True))


def test_a_short_run_encodes_only_what_it_draws(supply, episodes):
    draw(supply(policy := Regression(), episodes, draws=4), 4)
    assert policy.encoded == 5


def test_a_stream_follows_the_seed_and_visits_every_example_equally_often(supply, episodes):
    first, again, other = (places(draw(supply(Regression(), episodes, TIGHT, seed), 180)) for seed in (0, 0, 1))
    assert first == again != other
    assert len(counts := Counter(first)) == 18 and set(counts.values()) <= {9, 10, 11}


def test_memory_stays_near_the_budget_on_a_dataset_forty_times_larger(supply):
    def frames(times):
        return (np.zeros((128, 128, 3), np.uint8) for _ in times)

    low_dim = Observation({}, {"eef_pos": np.zeros((400, 3))}, ("",) * 400)
    episodes, budget = [Demonstration("", low_dim, np.zeros((400, 7), np.float32), {"scene": frames})] * 4, 2 * 10**6
    tracemalloc.start()  # it sees NumPy's arrays
    supplied = supply(Regression(), episodes, budget)
    for seed in range(400):
        draw(supplied, 4, seed)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert budget / 2 < peak < 1.5 * budget, "it holds 39 frames; a batch, its copy and those in hand come on top"


@pytest.mark.parametrize("head", HEADS)
def test_micro_batches_change_neither_the_losses_nor_the_weights(supply, episodes, head):
    results = []
    for micro_batch in (None, 3):
        policy = HEADS[head](lead=1)
        config = SFTConfig(steps=5, batch_size=8, micro_batch=micro_batch, learning_rate=0.05, token_spread=0.5)
        losses = list(fit(policy, supply(policy, episodes, TIGHT), config, seed=0))
        results.append([*losses, *policy.table.flatten().tolist(), policy.gain.item()])
    assert results[0] == pytest.approx(results[1], abs=1e-5)
    assert policy.gain.item() != pytest.approx(1, abs=0.02), "the gradient reaches what `condition` trains"


def numbered(number, length, cameras=None):
    """The scene's grey is the time, and the state holds the episode's `number` and the time."""

    def frames(times):
        return (np.full((16, 16, 3), time, np.uint8) for time in times)

    position = np.repeat(number + 0.01 * np.arange(length)[:, None], 3, axis=1)
    low_dim = Observation({}, {"eef_pos": position}, ("",) * length)
    return Demonstration(f"Episode {number}", low_dim, np.zeros((length, 1), np.float32), cameras or {"scene": frames})


def loaders():
    return [thread for thread in threading.enumerate() if thread.name.startswith("loader")]


def test_batches_do_not_depend_on_the_number_of_loaders(supply):
    episodes, results = [numbered(number, 60 + number) for number in range(20)], []
    for threads in (1, 2, 7):
        supplied = supply(Regression(), episodes, 2 * 10**6, threads=threads)
        batch = draw(supplied, 200)
        assert supplied.how.startswith("streamed") and len({number for number, _ in places(batch)}) > 5
        assert batch.encoded.greys[:, 0].tolist() == [time for _, time in places(batch)]
        results.append(places(batch))
    assert results[0] == results[1] == results[2]


def test_a_frames_memory_is_used_again_only_when_nothing_holds_it():
    loaded = loading.read_ahead([numbered(0, 200)], {"scene": Camera("scene")}, ahead=8, threads=2)
    held, addresses = [], set()
    with closing(loaded):
        for time, moment in enumerate(next(loaded).iter_observations()):
            addresses.add(moment.images["scene"].ctypes.data)
            if time % 20 == 0:
                held.append(moment.images["scene"][0, 3:])
    assert [set(each.flat) for each in held] == [{time} for time in range(0, 200, 20)]
    assert len(addresses) <= len(held) + 8 + 4, "those held, those read ahead, and those in hand"


def test_one_episode_is_decoded_by_several_threads_at_once_and_ahead_of_the_draws(supply):
    together, reached = threading.Barrier(3, timeout=30), threading.Event()

    def frames(times):
        if threading.current_thread() is not threading.main_thread() and times.start < 60:
            together.wait()  # 800 examples fit, so 100 are read ahead, in stretches of 25
        if times.stop > 750:
            reached.set()
        return (np.zeros((16, 16, 3), np.uint8) for _ in times)

    episode = numbered(0, 1000, {"scene": frames})
    budget = 800 * (16 * 16 * 3 + 24 + 2048)
    assert "buffer of 700" in supply(Regression(), [episode], budget, threads=3).how
    assert reached.wait(30)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize(("raises", "message"), [(True, "a bad frame"), (False, "its scene camera has 90 frames")])
def test_damage_is_reported_when_its_frame_is_reached_and_no_loader_is_left(threads, raises, message):
    def frames(times):
        yield from (np.zeros((16, 16, 3), np.uint8) for time in times if time < 90)
        if raises and times.stop > 90:
            raise corrupt("Episode 0", "a bad frame")

    episodes, budget, drawn = [numbered(0, 200, {"scene": frames})], 100 * (16 * 16 * 3 + 24 + 2048), 0
    with (
        pytest.raises(InputError, match=f"^Episode 0 is corrupt: {message}"),
        supply_examples(Regression(), episodes, budget, 10**6, 4, 0, threads) as supplied,
    ):
        while draw(supplied, 1):
            drawn += 1
    assert drawn == 90 - (100 - 32) and not loaders()


@pytest.mark.parametrize(("budget", "draws"), [(ROOMY, 10**6), (ROOMY, 1), (20 * 2900, 10**6)])
@pytest.mark.parametrize("damaged_from", [0, 3])
def test_one_episode_with_a_damaged_picture_ends_there_and_the_others_keep_their_pictures(budget, draws, damaged_from):
    def episode(number, whole):
        def frames(times):
            for time in times:
                if time >= whole:
                    raise corrupt(f"Episode {number}", "a bad frame")
                yield np.full((16, 16, 3), 10 * number + time, np.uint8)

        places = np.repeat(10.0 * number + np.arange(8)[:, None], 7, axis=1).astype(np.float32)
        low_dim = Observation({}, {"eef_pos": places[:, :3]}, ("go",) * 8)
        return Demonstration(f"Episode {number}", low_dim, places, {"scene": frames})

    def drawn(*wholes):
        episodes = [episode(number, whole) for number, whole in enumerate(wholes)]
        damage = DamagedImageCounter(DataConfig("data"), len(episodes), told.append)
        with supply_examples(Regression(), episodes, budget, draws, 4, 0, 2, damage) as supplied:
            return supplied.draw(600, torch.Generator().manual_seed(0))

    told = []
    examples = drawn(damaged_from, 8, 8, 8)
    greys = examples.encoded(slice(None)).greys[:, 0]
    assert greys.tolist() == examples.actions[:, 0, 0].tolist() and len(told) == 1 and not loaders()
    assert set(greys.tolist()) == {*range(damaged_from), *(10 * n + time for n in (1, 2, 3) for time in range(8))}
    with pytest.raises(InputError, match="2 of the 4 episodes cannot be used"):
        drawn(damaged_from, 8, 5, 8)


@pytest.mark.parametrize("budget", [ROOMY, 2 * 10**6])
def test_ctrl_c_leaves_no_loader(budget):
    class Interrupted(Regression):
        def encode(self, observation):
            if self.encoded:
                assert loaders()
                raise KeyboardInterrupt
            return super().encode(observation)

    episodes = [numbered(number, 100) for number in range(20)]
    with pytest.raises(KeyboardInterrupt), supply_examples(Interrupted(), episodes, budget, 10**6, 4, 0, 3) as supplied:
        draw(supplied, 1)
    assert not loaders()


@pytest.mark.parametrize("upside_down", [False, True])
@pytest.mark.parametrize("mirror", [False, True])
def test_a_policy_sees_upright_frames_and_turns_them_without_a_copy(supply, episodes, mirror, upside_down):
    class Turning(Regression):
        conventions = Conventions(ActionSpec(), {"scene": Camera("key", mirror, upside_down)})

        def encode(self, observation):
            self.seen = observation
            return super().encode(observation)

    policy = Turning(history=2)
    ((number, time),) = places(draw(supply(policy, episodes, TIGHT), 1))
    for moment, then in ((policy.seen, time), (policy.seen.earlier[0], max(time - 1, 0))):
        upright = script.frames(number, then + 1, "scene")[-1:]
        turned = frames_on(moment, policy.conventions, torch.device("cpu"))["key"].numpy()
        assert np.array_equal(moment.images["scene"], upright)
        assert np.array_equal(turned, upright[:, :: -1 if upside_down else 1, :: -1 if mirror else 1])
        assert np.shares_memory(turned, moment.images["scene"])


def test_frames_that_are_stored_as_the_policy_turns_them_are_never_flipped(supply, episodes, monkeypatch):
    strides = []
    for module in (demonstration, loading):
        monkeypatch.setattr(module, "contiguous", lambda frame: strides.extend(frame.strides) or frame.copy())
    policy = Regression()
    policy.conventions = replace(policy.conventions, cameras=LIBERO.cameras)
    supplied = supply(policy, episodes, TIGHT)
    strides.clear()  # the first example, which tells the sizes, is read plainly
    draw(supplied, 30)
    assert strides and min(strides) >= 0


@pytest.mark.parametrize("layout", ["images", "video", "hdf5"])
def test_a_stretch_of_an_episode_holds_the_frames_that_reading_all_of_it_gives(tmp_path, layout):
    if layout == "hdf5":
        data = script.read(layouts.libero(tmp_path / "open_the_drawer_demo.hdf5"))
    else:
        data = script.read(layouts.lerobot_v2(tmp_path, video=layout == "video"), conventions="libero")
    for each in data.episodes:
        whole = each.observations().images["wrist"]
        for start in range(len(each) - 1):
            assert np.array_equal(list(each.cameras["wrist"](range(start, start + 2))), whole[start : start + 2])


def steady(actions):
    low_dim = Observation({}, {"eef_pos": np.zeros((len(actions), 3))}, ("",) * len(actions))
    frames = {"scene": lambda times: iter(np.zeros((len(times), 1, 1, 3), np.uint8))}
    return [Demonstration("", low_dim, np.float32(actions)[:, None], frames)]


def test_actions_beyond_the_ends_teach_nothing(supply):
    """The L1 loss finds medians: 0.2 before, 0.6 at and 1.0 after the observation. Repeating the ends would not."""
    policy = Regression(lead=1)
    episodes = steady([0.2, 1.0]) + 3 * steady([0.6])
    list(
        fit(
            policy, supply(policy, episodes), SFTConfig(steps=200, batch_size=32, learning_rate=0.03, weight_decay=0), 0
        )
    )
    assert policy.table[:, 0, 0].tolist() == pytest.approx([0.2, 0.6, 1.0], abs=0.03)


def test_a_loss_that_is_not_finite_stops_the_run(supply):
    policy = Regression()
    with pytest.raises(RunError, match="step 0 is not finite"):
        list(fit(policy, supply(policy, steady([np.inf])), SFTConfig(steps=2, batch_size=2), 0))
