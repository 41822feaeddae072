"""The shipped base rests on the fast renderer's pictures and on lean physics, so a change to either shows here."""

import numpy as np
import pytest
import torch

import vla_rl
from vla_rl.commands.eval import EvalSettings
from vla_rl.config.settings import load_settings
from vla_rl_policies.mini.rebuild import gather, position_errors

pytestmark = [pytest.mark.libero, pytest.mark.slow]
JOB = ("recipe=libero_mini", "sim.tasks=6", "sim.workers=0", "sim.slots=2", "device=cpu")


def test_the_base_sees_the_object_and_the_basket_to_millimetres():
    settings = load_settings(EvalSettings, JOB)
    with settings.sim.open() as env:
        policy = settings.policy.load(env.spec, torch.device("cpu"))
        errors = position_errors(policy, gather(env, 60, "val", np.random.default_rng(0), hold=3))
    assert not policy.caveats and (np.median(errors, axis=0) < 0.004).all()


def test_the_base_solves_its_easiest_task(tmp_path):
    summary = vla_rl.eval(*JOB, "eval.split=val", "eval.episodes=4", "eval.videos=0", f"run.dir={tmp_path}")
    assert summary.eval.success >= 0.75
