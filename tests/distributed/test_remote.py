"""Exploring elsewhere, with a copy of the policy in this process where Ray would have an actor."""

import copy
import math
import os
from dataclasses import dataclass, replace

import pytest
import torch

import vla_rl
from tests.runs.toy_runs import train
from tests.toy_algorithms import build, flat_state
from tests.toy_heads import SAMPLERS, Scaled
from tests.toy_sims import LineConfig
from tests.toys import Position
from vla_rl.algorithms import GRPOConfig, PPOConfig
from vla_rl.algorithms.losses import behaviour_weights
from vla_rl.distributed.group import LearnerGroup, take_own_gpu
from vla_rl.distributed.shards import own_rows, read_rows, write_rows
from vla_rl.rollout.contexts import Capacity
from vla_rl.rollout.play import noop
from vla_rl.rollout.remote import RemoteCollector, RemoteEnv, play_request
from vla_rl.sampling import FlowSDEConfig
from vla_rl.training.loop import run_iteration


class Elsewhere(RemoteEnv):
    def __init__(self, env, staleness=0):
        self._env, self.spec, self.slots, self.staleness = env, env.spec, env.slots, staleness
        self.orders, self.sent = [], set()

    def request(self, request, sampler, needs_observations):
        self.orders.append(twin := copy.deepcopy(sampler))
        deliveries = play_request(self._env, request, twin, needs_observations, noop)
        self.sent |= {type(each.seen).__name__ for each in deliveries}
        return lambda on_finish: deliveries


@dataclass(frozen=True)
class Large(Position):
    ballast: torch.Tensor


class Bulky(Scaled):
    def encode(self, observation):
        return Large(super().encode(observation).x, torch.zeros(len(observation), 1000))


@pytest.mark.parametrize(
    "config", [PPOConfig(episodes=12, critic_warmup=0, timeout="bootstrap"), GRPOConfig(episodes=12, group_size=3)]
)
@pytest.mark.parametrize(
    ("policy", "room", "sent"), [(Scaled, None, "Position"), (Bulky, None, "Observation"), (Scaled, 9, "Observation")]
)
def test_an_update_is_the_same_and_the_smaller_record_is_sent(config, policy, room, sent):
    def learned(wrap, **setup):
        algorithm = build(config, FlowSDEConfig().build(policy(0.45)), **setup)
        algorithm.capacity = room and Capacity(0, room)
        with LineConfig().open() as env:
            where = wrap(env)
            results = [run_iteration(algorithm, where, number) for number in range(2)]
        return [(each.outcomes, each.metrics) for each in results], where

    (expected, _), (found, elsewhere) = learned(lambda env: env), learned(Elsewhere, collector=RemoteCollector)
    assert found == expected and found[-1][1]["policy_steps"]
    assert elsewhere.sent == {sent}


@pytest.mark.parametrize("staleness", [1, 2])
def test_the_weights_that_explore_lag_by_the_staleness_and_no_more(staleness):
    ppo = build(
        PPOConfig(episodes=8, iterations=5, critic_warmup=0, learning_rate=0.01),
        SAMPLERS["gaussian"](0.45),
        collector=RemoteCollector,
    )
    versions = []
    with LineConfig().open() as env:
        elsewhere = Elsewhere(env, staleness)
        for number in range(5):
            versions.append(ppo.policy.mean.tolist())
            run_iteration(ppo, elsewhere, number)
    used = [versions.index(each.policy.mean.tolist()) for each in elsewhere.orders]
    assert used == [max(number - staleness, 0) for number in range(5)]


@pytest.mark.parametrize("average", [False, True])
def test_the_gradient_from_stale_episodes_is_weighted_by_their_behaviour_likelihoods(average):
    """At a ratio of 1 the gradient is -mean(w A ∇log π), and a Gaussian's w and ∇log π can be written down."""
    config = PPOConfig(episodes=16, epochs=1, minibatches=1, ratio="chunk", max_grad_norm=1e9, learning_rate=1e-9)
    ppo = build(replace(config, average_coordinates=average), SAMPLERS["gaussian"](0.3))
    with LineConfig().open() as env:
        rollout = replace(ppo.collect(env, 0, noop).data, stale=True)
    ppo.policy.mean.data += 0.2
    advantages = torch.linspace(-1, 2, len(rollout.chunks))
    metrics = ppo.update_policy(rollout, 0, advantages)

    actions = next(rollout.chunks.trace.tensors()).reshape(len(advantages), -1)
    assert actions.shape[1] == 4
    log_weights = (((actions - 0.3) ** 2 - (actions - 0.5) ** 2) / (2 * 0.4**2)).sum(dim=1)
    assert (log_weights > math.log(2)).any() and (log_weights < 0).any()
    gradient = -(log_weights.exp().clamp(max=2)[:, None] * advantages[:, None] * (actions - 0.5) / 0.4**2).mean(dim=0)
    gradient /= 4 if average else 1
    torch.testing.assert_close(10 * flat_state(ppo)["policy_optimizer:mean/exp_avg"][:2, :2].flatten(), gradient)
    assert metrics["behaviour_kl"] == pytest.approx(float((log_weights.expm1() - log_weights).mean()), rel=1e-4)
    assert behaviour_weights(torch.tensor([1e9, -1e9])).tolist() == [2, 0]


@pytest.mark.parametrize("length", [1, 5, 12])
@pytest.mark.parametrize(("written", "read"), [(1, 4), (4, 1), (3, 5), (8, 2)])
def test_rows_are_divided_as_torch_chunks_them_however_they_were_stored(tmp_path, length, written, read):
    whole = torch.arange(2.0 * length).view(length, 2)
    for part in range(written):
        rows = own_rows(length, part, written)
        write_rows(tmp_path, {"moment": whole[rows.start : rows.stop], "step": torch.tensor(3.0)}, part, written)
    found = [read_rows(tmp_path, part, read) for part in range(read)]
    assert [each["moment"].tolist() for each in found if len(each["moment"])] == [c.tolist() for c in whole.chunk(read)]
    assert all(each["step"] == 3 for each in found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("runtime.parallel=zero", "Choose from: ddp, fsdp"),
        ("runtime.learners=2", "runtime.learners"),
        ("runtime=ray runtime.staleness=1", "Add runtime.placement=mixed or separate"),
        ("runtime=ray runtime.simulator_gpus=1", "Add runtime.placement=separate"),
        ("runtime=ray runtime.learners=33", "at least the 33 learners"),
        ("runtime=ray runtime.address=ray://head:10001", "ray job submit"),
    ],
)
def test_a_runtime_that_cannot_work_is_refused(tmp_path, arguments, message):
    with pytest.raises(vla_rl.InputError, match=message):
        train(tmp_path / "run", *arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("visible", "own"), [(None, "1"), ("4,6", "6")])
def test_under_torchrun_a_learner_sees_only_its_own_gpu(monkeypatch, visible, own):
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "1"} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {}))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(vla_rl.InputError, match="more learners than the 1 GPUs"):
        take_own_gpu("auto")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    take_own_gpu("auto")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == own


@pytest.mark.gpu
def test_offloaded_moments_wait_on_the_host_and_give_the_same_update():
    def learned(offload):
        sampler = FlowSDEConfig().build(Scaled(0.45).cuda())
        encode = sampler.policy.encode
        sampler.policy.encode = lambda observation: encode(observation).to(torch.device("cuda"))
        ppo = build(PPOConfig(episodes=8, critic_warmup=0), sampler, ranks=LearnerGroup(offload=offload))
        with LineConfig().open() as env:
            for number in range(2):
                run_iteration(ppo, env, number)
        assert flat_state(ppo)["policy_optimizer:mean/exp_avg"].is_cuda != offload
        return ppo.policy.mean

    torch.testing.assert_close(learned(True), learned(False))


def test_what_has_one_learner_is_refused_under_torchrun(monkeypatch, capsys):
    from vla_rl.cli.main import main

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    for command, message in {
        "train algo=residual": "runs on one learner",
        "train runtime=ray": "its own",
        "eval": "Only `train`",
    }.items():
        assert main(command.split()) == 2 and message in capsys.readouterr().err
