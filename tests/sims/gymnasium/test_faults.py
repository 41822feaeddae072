"""What an environment gives is used whole, or named."""

import numpy as np
import pytest

import vla_rl
from vla_rl.contracts import InputError, RunError
from vla_rl.rollout.play import Player, play
from vla_rl_sims.gymnasium import GymnasiumConfig

MODULE = "tests.sims.gymnasium.user_envs"
either_kind = pytest.mark.parametrize("vector", [False, True])


def config(factory, **settings):
    usual = {"instruction": "go", "max_steps": 4, "slots": 3, "workers": 0}
    return GymnasiumConfig(suite=f"{MODULE}:{factory}", **usual | settings)


class Obedient(Player):
    def act(self, observation, playing):
        sides = [{"go left": -1, "go right": 1}.get(text, 0) for text in observation.instructions]
        return np.float32(sides)[:, None, None].repeat(self.size, axis=2)


def played(sim, episodes=2):
    with sim.open() as env:
        actor, spec = Obedient(), env.spec
        actor.size = spec.action.size
        return play(env, [spec.episode(task.index, "val", n) for task in spec.tasks for n in range(episodes)], actor, 0)


@either_kind
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "state field 'observation' holds nan"),
        ("inf", "state field 'observation' holds inf"),
        ("text", "names 'success'.*False"),
        ("nan_success", "names 'success'.*nan"),
        ("pair", r"names 'success'.*\[True, False\]"),
    ],
)
def test_a_fault_after_the_trial_episode_is_named(fault, message, vector):
    with pytest.raises((InputError, RunError), match=message):
        played(config("make_faulty", kwargs={"fault": fault}, vector=vector), episodes=3)


def test_an_observation_that_changes_shape_is_named_even_where_some_columns_are_read():
    with pytest.raises(RunError, match=r"'observation' .* has the shape \[3\], and after a reset it had .*\[2\]"):
        played(config("make_faulty", kwargs={"fault": "shape"}, state={"x": "observation[0:2]"}))


@either_kind
def test_a_success_in_a_list_counts(vector):
    assert all(each.success for each in played(config("make_faulty", kwargs={"fault": "list"}, vector=vector), 3))


@either_kind
def test_an_episode_that_ends_in_nan_has_diverged(vector):
    outcomes = played(config("make_faulty", kwargs={"fault": "nan_end"}, vector=vector))
    assert [(each.diverged, each.success, each.steps) for each in outcomes] == [(True, False, 2)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 1])
def test_the_trial_episode_has_the_workers_deadline(workers):
    with pytest.raises(RunError, match="silent for 2 s"):
        config("make_faulty", kwargs={"fault": "hang"}, workers=workers, timeout_s=2).spec()


def test_a_vector_environment_of_a_fixed_size_is_refused_for_that():
    with pytest.raises(InputError, match=r"always gives 10 environments.*sim\.vector=false"):
        config("make_ten", vector=True, slots=10).spec()


@either_kind
def test_each_instruction_in_the_observation_is_a_task_and_reaches_the_policy(vector):
    sim = config("make_sides", instruction="observation:words", vector=vector)
    assert [task.instruction for task in sim.spec().tasks] == ["go left", "go right"]
    assert [each.success for each in played(sim, episodes=8)] == [True] * 16


def test_drawn_instructions_keep_the_contract():
    keys = f"sim.suite={MODULE}:Sides", "sim.instruction=observation:words", "sim.max_steps=4", "sim.workers=0"
    assert vla_rl.conform("sim=gymnasium", *keys)["seeding"] == "passed"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"instruction": None}, "or sim.instruction=observation:words for its own"),
        ({"instruction": "observation:x"}, "texts are: words"),
        ({"kwargs": {"wording": "endless"}}, "more than 100 instructions"),
        ({"kwargs": {"wording": "changing"}, "tasks": "go left"}, "changed from 'go left' to 'now stop'"),
        ({"state": {"told": "words"}}, "sim.state.told names 'words', which holds no numbers"),
    ],
)
def test_text_that_cannot_be_used_is_refused(settings, message, monkeypatch):
    monkeypatch.setattr(Obedient, "act", lambda self, seen, playing: np.zeros((len(playing), 1, 1)))
    with pytest.raises((InputError, RunError), match=message):
        played(config("Sides", **{"instruction": "observation:words"} | settings))


@either_kind
def test_what_the_policy_is_not_shown_gets_a_caveat(vector):
    (caveat,) = config("make_sides", vector=vector).spec().caveats
    assert "not shown table, words" in caveat and "sim.instruction=observation:words" in caveat
    whole = {"instruction": "observation:words", "state": {"x": "x", "table": "table"}}
    assert config("make_sides", vector=vector, **whole).spec().caveats == ()


def test_an_ignored_seed_is_one_failure():
    keys = f"sim.suite={MODULE}:UserReach-v0", "sim.kwargs.seeded=false", "sim.kwargs.camera=true", "sim.workers=0"
    with pytest.raises(RunError) as raised:
        vla_rl.conform("sim=gymnasium", "sim.instruction=go", *keys)
    assert [line.partition(":")[0] for line in str(raised.value).splitlines()[1:]] == ["seeding"]
