"""`pytest -s` prints the coverage figures."""

import numpy as np
import pytest
from scipy import optimize, stats

from vla_rl.evaluation.statistics import (
    chance_of_fall,
    clustered_difference,
    clustered_score,
    difference_over_seeds,
    holm,
    paired_difference,
    score,
    score_over_seeds,
)

TASKS = np.arange(4).repeat(50)
SKILL = np.array([-0.3, 0.4, 0.9, 1.5])[TASKS]


@pytest.mark.parametrize(("gained", "lost"), [(0, 0), (1, 7), (4, 4), (9, 0), (6, 3)])
def test_the_paired_test_is_scipys_exact_permutation_test(gained, lost):
    first, second = [0] * gained + [1] * lost + [0, 1], [1] * gained + [0] * lost + [0, 1]
    expected = stats.permutation_test(
        (first, second), lambda a, b, axis: (b - a).mean(axis), permutation_type="samples", n_resamples=np.inf
    )
    found = paired_difference(gained, lost, len(first))
    assert (found.difference, found.p) == pytest.approx((expected.statistic, expected.pvalue))


def test_the_paired_test_is_scipys_binomial_test_at_full_size():
    assert paired_difference(700, 610, 6500).p == pytest.approx(stats.binomtest(700, 1310).pvalue)


@pytest.mark.parametrize(("gained", "lost", "episodes"), [(1, 7, 21), (30, 12, 500), (9, 0, 50), (0, 0, 50), (2, 3, 5)])
def test_the_differences_bounds_are_where_the_score_test_turns(gained, lost, episodes):
    """The constrained maximum of the likelihood is found numerically here, and in closed form there."""
    for bound, z in zip(paired_difference(gained, lost, episodes).ci95, stats.norm.ppf([0.975, 0.025]), strict=True):

        def surprise(losing, bound=bound):
            chances = np.array([losing + bound, losing, 1 - 2 * losing - bound])
            return -np.log(chances) @ [gained, lost, episodes - gained - lost]

        limits = max(0, -bound), (1 - bound) / 2
        losing = optimize.minimize_scalar(surprise, bounds=limits, options={"xatol": 1e-10}).x
        spread = np.sqrt(episodes * (2 * losing + bound - bound**2))
        assert (gained - lost - episodes * bound) / spread == pytest.approx(z, abs=1e-4)


def test_gaining_every_episode_has_wilsons_interval_on_the_doubled_scale():
    low = stats.binomtest(5, 5).proportion_ci(method="wilson").low
    assert paired_difference(5, 0, 5).ci95 == pytest.approx((2 * low - 1, 1))
    assert paired_difference(0, 5, 5).ci95 == pytest.approx((-1, 1 - 2 * low))


def test_holm_scales_by_rank_and_keeps_the_order():
    assert holm([0.04, 0.01, 0.03, 0.9, 0.005]) == pytest.approx([0.09, 0.04, 0.09, 0.9, 0.025])


def test_seeds_that_agree_give_scipys_stratified_bootstrap():
    run = np.random.default_rng(0).random(1000) < np.repeat([0.05, 0.3, 0.6, 0.97], 250)
    expected = stats.bootstrap(
        run.reshape(4, 250), lambda *tasks, axis: np.mean([each.mean(axis) for each in tasks], axis=0),
        n_resamples=4000, method="percentile", random_state=0,
    )  # fmt: skip
    found = score_over_seeds(np.stack([run] * 3), np.arange(4).repeat(250))
    assert found.ci95 == pytest.approx(tuple(expected.confidence_interval), abs=0.002)  # unstratified is 0.009 wider
    assert (found.success, found.episodes) == (run.mean(), 3000)


def test_seeds_that_differ_far_beyond_episode_noise_give_scipys_t_intervals():
    rng, tasks = np.random.default_rng(0), np.arange(4).repeat(1000)
    first, second = (rng.random((4, 4000)) < np.c_[rates] for rates in ([0.3, 0.4, 0.45, 0.5], [0.5, 0.6, 0.7, 0.85]))
    alone = stats.ttest_1samp(second.mean(axis=1), 0).confidence_interval()
    welch = stats.ttest_ind(second.mean(axis=1), first.mean(axis=1), equal_var=False).confidence_interval()
    assert score_over_seeds(second, tasks, 100_000).ci95 == pytest.approx(tuple(alone), abs=0.005)
    assert difference_over_seeds(first, second, tasks, 100_000).ci95 == pytest.approx(tuple(welch), abs=0.005)


def test_seeds_that_never_fail_are_not_certain():
    wilson = stats.binomtest(200, 200).proportion_ci(method="wilson")
    assert score_over_seeds(np.ones((3, 200), bool), TASKS).ci95 == pytest.approx(tuple(wilson))


def test_tasks_of_one_episode_still_have_an_interval():
    run = np.arange(100) % 2 == 0
    assert score_over_seeds(np.stack([run, run]), np.arange(100)).ci95 == pytest.approx((0.4, 0.6), abs=0.011)


@pytest.mark.parametrize("episodes", [50, 500])
def test_wilsons_interval_covers_about_95_percent(episodes):
    """Exactly, as a sum over outcomes, for success rates from 2% to 98%."""
    wins, rates = np.arange(episodes + 1), np.linspace(0.02, 0.98, 49)[:, None]
    low, high = np.array([score(n < count for n in range(episodes)).ci95 for count in wins]).T
    covered = (stats.binom.pmf(wins, episodes, rates) * ((low <= rates) & (rates <= high))).sum(axis=1)
    print(f"\nWilson, {episodes} episodes: mean {covered.mean():.1%}, least {covered.min():.1%}")
    assert 0.945 < covered.mean() < 0.96 and covered.min() > 0.92


@pytest.mark.parametrize("episodes", [50, 500])
@pytest.mark.parametrize(("gain", "loss"), [(0.1, 0.1), (0.15, 0.05), (0.4, 0.02), (0.03, 0.01)])
def test_the_differences_interval_covers_about_95_percent_and_the_test_keeps_its_level(episodes, gain, loss):
    drawn = np.random.default_rng(0).multinomial(episodes, [gain, loss, 1 - gain - loss], 10_000)
    tables, counts = np.unique(drawn, axis=0, return_counts=True)
    found = [paired_difference(gained, lost, episodes) for gained, lost, _ in tables.tolist()]
    covered = np.average([each.ci95[0] <= gain - loss <= each.ci95[1] for each in found], weights=counts)
    alarms = np.average([each.p < 0.05 for each in found], weights=counts)
    print(f"\nTango, {episodes} episodes, {gain} gained, {loss} lost: {covered:.1%}; p < 0.05 in {alarms:.1%}")
    assert 0.935 < covered < (0.97 if episodes * (gain + loss) > 5 else 0.995)
    assert gain != loss or 0.01 < alarms < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "spread"), [(3, 0.0), (3, 0.3), (5, 0.3)])
def test_intervals_over_seeds_cover_about_95_percent(seeds, spread):
    """A run succeeds where its task's skill and three normal terms (seed, start state, luck) exceed 0."""
    rng, trials, covered = np.random.default_rng(0), 500, np.zeros(3)
    truths = [stats.norm.cdf((SKILL + gain) / np.sqrt(2 + spread**2)).mean() for gain in (0, 0.4)]
    for _ in range(trials):
        ease = SKILL + rng.normal(size=200)
        first, second = (
            ease + gain + rng.normal(0, spread, (seeds, 1)) + rng.normal(size=(seeds, 200)) > 0 for gain in (0, 0.4)
        )
        by_task = first.reshape(seeds, 4, 50).mean(axis=2)[rng.integers(seeds, size=(400, seeds, 4)), np.arange(4)]
        intervals = (
            (score_over_seeds(first, TASKS, 400).ci95, truths[0]),
            (difference_over_seeds(first, second, TASKS, 400).ci95, truths[1] - truths[0]),
            (np.quantile(by_task.mean(axis=(1, 2)), [0.025, 0.975]), truths[0]),
        )
        covered += [low <= truth <= high for (low, high), truth in intervals]
    one, difference, plain = covered / trials
    print(f"\n{seeds} seeds, spread {spread}: score {one:.1%}, difference {difference:.1%}; seeds by task {plain:.1%}")
    assert min(one, difference) > 0.925 and max(one, difference) < (0.98 if spread else 0.995)


def test_the_test_over_shared_starts_is_scipys_exact_permutation_test_of_their_sums():
    first, second = np.random.default_rng(3).random((2, 30)) < [[0.3], [0.7]]
    clusters = np.arange(10).repeat(3)
    sums = np.bincount(clusters, second.astype(int) - first)
    expected = stats.permutation_test((sums,), np.sum, permutation_type="samples", n_resamples=np.inf)
    assert clustered_difference(first, second, clusters).p == pytest.approx(expected.pvalue)


def test_a_total_over_shifts_covers_the_truth_where_independence_would_not():
    rng, clusters, held = np.random.default_rng(0), np.arange(50).repeat(4), np.zeros(2)
    for _ in range(1000):
        successes = rng.random(200) < rng.beta(0.3, 0.3, 50)[clusters]  # some starts are hard under every shift
        intervals = clustered_score(successes, clusters).ci95, score(successes).ci95
        held += [low <= 0.5 <= high for low, high in intervals]
    assert held[0] > 930 and held[1] < 800


def test_a_fall_is_judged_by_fishers_exact_test():
    expected = stats.fisher_exact([[4, 26], [9, 11]], alternative="less").pvalue
    assert chance_of_fall(9 / 20, 20, 4 / 30, 30) == pytest.approx(expected)
