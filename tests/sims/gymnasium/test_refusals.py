import numpy as np
import pytest

from vla_rl.contracts import Episode, InputError
from vla_rl_sims.gymnasium import GymnasiumConfig

MODULE = "tests.sims.gymnasium.user_envs"
USUAL = {"suite": f"{MODULE}:UserReach-v0", "instruction": "reach", "workers": 0, "slots": 2}
VECTOR = {"suite": f"{MODULE}:make_vector", "vector": True, "max_steps": 16}
UNSHARED = {"vectorization_mode": "async", "vector_kwargs": {"shared_memory": False}}


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"suite": ""}, "needs sim.suite"),
        ({"instruction": None}, "Set sim.instruction"),
        ({"suite": "Pendulm-v1"}, "Did you mean: `Pendulum`"),
        ({"suite": "no_such_module:Reach-v0"}, "needs the module no_such_module.*PYTHONPATH"),
        ({"suite": "envs/mine.py:make"}, "MODULE:NAME"),
        ({"suite": f"{MODULE}:make_nothing"}, "neither registers nor defines make_nothing"),
        ({"suite": f"{MODULE}:Reach"}, "Set sim.max_steps"),
        ({"suite": "builtins:dict"}, "needs a gymnasium.Env"),
        ({"suite": "CartPole-v1"}, r"Discrete\(2\).*Box"),
        ({"kwargs": {"radios": 1}}, "unexpected keyword argument 'radios'"),
        ({"kwargs": {"num_envs": 4}}, "Set sim.slots"),
        ({"kwargs": {"key": "solved"}}, "no success or is_success.*holds: steps, solved.*sim.success=KEY"),
        ({"success": "sucess"}, "no sucess.*holds: steps, success"),
        ({"cameras": {"scene": "pixels"}}, r"holds: eef_pos \[3\], task/offset \[3\]"),
        ({"state": {}}, "would see nothing"),
        (VECTOR | {"vector": False}, "num_envs.*sim.vector"),
        (VECTOR | {"kwargs": {"fault": "mask"}}, r"ignores options\['reset_mask'\].*sim.vector=false"),
        (VECTOR | {"kwargs": {"mode": "SameStep"}, "cameras": {"scene": "render"}}, "cannot show how an episode ended"),
        ({"vector": True, "kwargs": UNSHARED}, "shared_memory=True"),
    ],
)
def test_what_cannot_work_is_refused_with_the_fix(settings, message):
    with pytest.raises(InputError, match=message):
        GymnasiumConfig(**USUAL | settings).spec()


def test_a_native_vector_environment_without_a_seed_for_each_copy_is_refused():
    with pytest.raises(InputError, match=r"cannot reset one of its environments.*vectorization_mode=sync"):
        GymnasiumConfig(**USUAL | VECTOR | {"suite": f"{MODULE}:make_cart_poles"}).spec()


def test_a_same_step_reset_that_hides_the_ending_is_refused():
    with GymnasiumConfig(**USUAL | VECTOR | {"kwargs": {"mode": "SameStep", "fault": "final"}}).open() as env:
        env.reset([0], [Episode("", 0, "train", 0)])
        with pytest.raises(InputError, match="final_obs"):
            env.step([0], np.ones((1, 16, 3)))


@pytest.mark.parametrize("vector", [False, True])
def test_an_environment_that_ignores_its_seed_gets_a_caveat(vector):
    (caveat,) = GymnasiumConfig(**USUAL, vector=vector, kwargs={"seeded": False}).spec().caveats
    assert "not held out" in caveat
