from contextlib import closing

import numpy as np
import pytest

from vla_rl.contracts import Episode, InputError
from vla_rl_sims.gymnasium import GymnasiumConfig

MODULE = "tests.sims.gymnasium.user_envs"
USUAL = {"suite": f"{MODULE}:UserReach-v0", "instruction": "reach", "workers": 0, "slots": 2}
VECTOR = {"suite": f"{MODULE}:make_vector", "vector": True, "max_steps": 16}
REGISTERED = {"suite": f"{MODULE}:make_registered", "max_steps": 19, "kwargs": {"radius": 9}}
STACKED = {"suite": f"{MODULE}:make_grey", "max_steps": 16, "kwargs": {"stack": 4}}
RENDERED = {"max_steps": 16, "cameras": {"scene": "render"}}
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
        ({"success": "steps"}, "'steps', whose values are not just 0 and 1"),
        (VECTOR | {"success": "steps", "kwargs": {"mode": "SameStep"}}, "not just 0 and 1"),
        (REGISTERED, "after 16 actions, so the limit cannot be 19. Set sim.max_steps=16"),
        (REGISTERED | {"vector": True}, "after 16 actions"),
        (VECTOR | {"max_steps": 19}, "after 16 actions"),
        (STACKED, "would see nothing"),
        (STACKED | {"cameras": {"scene": "observation"}}, "remove the frame stack"),
        (RENDERED | {"suite": f"{MODULE}:Blind"}, r"render\(\) raised NotImplementedError"),
        (RENDERED | {"suite": f"{MODULE}:NeedsPygame"}, "pygame is not installed.*install what it needs"),
        (VECTOR | {"kwargs": {"mode": "SameStep", "fault": "final"}}, "gives no info.'final_obs'"),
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


def test_a_flag_that_turns_into_a_number_stops_the_run():
    """The trial episode has one step, in which the count is 1."""
    sim = GymnasiumConfig(**USUAL, success="steps", max_steps=1)
    with closing(sim.make_batch(1)) as batch:
        batch.reset([0], [Episode("", 0, "train", 0)])
        batch.act(np.zeros((1, 3)), np.ones(1, bool))
        with pytest.raises(InputError, match="not just 0 and 1"):
            batch.act(np.zeros((1, 3)), np.ones(1, bool))


@pytest.mark.parametrize("vector", [False, True])
def test_an_environment_that_ignores_its_seed_gets_a_caveat(vector):
    (caveat,) = GymnasiumConfig(**USUAL, vector=vector, kwargs={"seeded": False}).spec().caveats
    assert "not held out" in caveat
