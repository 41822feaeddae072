"""Every family, algorithm and command, briefly, on CUDA."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import vla_rl
from tests.rewards.made import picture
from tests.serving.served import served
from vla_rl.commands.serve import ServeSettings
from vla_rl.config.settings import load_settings
from vla_rl.policy import Memory
from vla_rl.policy.checks import probe_observation
from vla_rl.sampling.deployment import deploy
from vla_rl_policies.remote import RemoteConfig

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
lerobot, openvla = pytest.mark.lerobot, pytest.mark.openvla

SIM = "sim.workers=0 sim.tasks=0 sim.slots=4 sim.max_steps=6"
SHORT = f"device=cuda {SIM} eval.episodes=1 eval.videos=0"
TRAIN = f"{SHORT} val.episodes=0 algo.iterations=1 algo.episodes=4"
ON_POLICY = f"{TRAIN} algo.epochs=1 algo.minibatches=2 algo.target_kl=null"
PPO = f"{ON_POLICY} algo=ppo algo.critic_warmup=0 algo.critic_epochs=1"
DPPO = PPO.replace("algo=ppo", "algo=dppo")
OFF_POLICY = f"{TRAIN} algo.warmup_actions=0 algo.critic_only_updates=0 algo.hidden=32 algo.batch_size=16"
OFF_POLICY += " algo.iterations=2 algo.update_ratio=0.1"
OGPO = "algo=ogpo algo.critic_only_updates=4 algo.groups_per_step=1 algo.minibatch=8 algo.group_size=2 algo.best_of=2"
ACTOR_ALONE = "algo=residual algo.base_episodes=0 algo.critic_skill=null"


def jobs(marks=(), **arguments):
    return [pytest.param(each, id=name, marks=marks) for name, each in arguments.items()]


def run(command, folder, arguments):
    """Later keys win."""
    settings = dict(each.split("=", 1) for each in arguments.split())
    return command(*(f"{key}={value}" for key, value in settings.items()), f"run.dir={folder}")


def train(folder, arguments):
    """The last iteration's metrics, of a run that used the GPU and never gave up its fast path."""
    run(vla_rl.train, folder, arguments)
    assert json.loads((folder / "environment.json").read_text())["hardware"]["device"] == torch.cuda.get_device_name()
    assert "plain path" not in (folder / "summary.json").read_text()
    metrics = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    assert all(value is not None and math.isfinite(value) for value in metrics.values())
    return metrics


def assert_learned(metrics):
    assert metrics["policy_steps"] >= 2 and not metrics["skipped_steps"] and metrics["grad_norm"] > 0
    assert metrics["likelihood_gap"] < 0.05


def weights(folder):
    files = sorted(folder.rglob("*.safetensors"))
    return {(file.name, name): values for file in files for name, values in load_file(file).items()}


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Its charts take as long as one of these runs, and use no GPU."""
    monkeypatch.setattr("vla_rl.training.online.write_report", lambda folder: None)


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "demonstrations"
    return vla_rl.collect("sim.workers=0", "sim.tasks=0", f"data.path={path}", "data.episodes_per_task=2")


@pytest.mark.parametrize(
    "arguments",
    [
        *jobs(
            mini=f"{PPO} algo.start_kl_weight=0.01 algo.timeout=bootstrap algo.value_head=hl_gauss",
            mini_offload=f"{PPO} runtime.offload=true algo.iterations=2",
            mini_dppo=f"{DPPO} policy=mini_diffusion",
            mini_tokens=f"{PPO} policy=mini_token",
        ),
        *jobs(
            lerobot,
            pi0=f"{PPO} policy=pi0_tiny",
            pi0_lora=f"{PPO} policy=pi0_tiny policy.train=lora",
            pi0_full=f"{PPO} policy=pi0_tiny policy.train=full",
            pi05=f"{PPO} policy=pi05_tiny",
            pi05_flow_noise_lora=f"{PPO} policy=pi05_tiny sampler=flow_noise policy.train=lora",
            smolvla=f"{PPO} policy=smolvla_tiny",
            smolvla_lora=f"{PPO} policy=smolvla_tiny policy.train=lora",
            smolvla_full=f"{PPO} policy=smolvla_tiny policy.train=full",
            diffusion=f"{DPPO} policy=diffusion_tiny",
        ),
        *jobs(
            openvla,
            openvla=f"{PPO} policy=openvla_tiny sim.max_steps=2",
            oft_lora=f"{PPO} policy=openvla_oft_tiny policy.train=lora",
            oft_l1_full=f"{PPO} policy=openvla_oft_l1_tiny policy.train=full",
        ),
    ],
)
def test_an_on_policy_iteration_learns_from_the_likelihoods_that_acted(tmp_path, arguments):
    assert_learned(train(tmp_path, arguments))


def test_ppo_raises_the_success_rate(tmp_path):
    job = "recipe=reach device=cuda sim.workers=0 algo.iterations=7 eval.episodes=40 eval.videos=0 val.episodes=0"
    summary = run(vla_rl.train, tmp_path, f"{job} algo.start_kl_weight=0.01")
    assert summary.after.success > summary.before.success + 0.1


def test_grpo_learns_from_groups_with_both_outcomes(tmp_path):
    groups = "algo=grpo algo.group_size=8 algo.episodes=16 sim.slots=16 sim.max_steps=null"
    assert_learned(train(tmp_path, f"{ON_POLICY} {groups}"))


@lerobot
def test_contexts_give_the_same_update_from_either_tier_or_encoded_again(tmp_path):
    def with_room(name, device, host):
        room = f"algo.device_cache_gib={device} algo.host_cache_gib={host}"
        return train(tmp_path / name, f"{PPO} policy=pi0_tiny policy.chunk=3 algo.micro_batch=2 {room}")

    settings = load_settings(ServeSettings, ["policy=pi0_tiny", "sim.tasks=0"])
    spec = settings.sim.spec()
    one = settings.policy.load(spec, torch.device("cuda")).encode(probe_observation(spec, 1)).nbytes / 2**30
    on_device, split = with_room("device", 1, 0), with_room("split", 3.5 * one, 1)
    short = with_room("short", 2.5 * one, 2.5 * one)
    assert on_device["kept_contexts"] == split["kept_contexts"] == 1 > short["kept_contexts"]
    assert [split["grad_norm"], short["grad_norm"]] == pytest.approx([on_device["grad_norm"]] * 2, rel=0.02)
    assert_learned(short)


@pytest.mark.parametrize(
    "arguments",
    [
        *jobs(
            residual="algo=residual", residual_trained_encoder="algo=residual algo.encoder=trained", dsrl="algo=dsrl"
        ),
        *jobs(ogpo=OGPO, ogpo_diffusion=f"{OGPO} policy=mini_diffusion", best_of=f"{ACTOR_ALONE} algo.best_of=2"),
        *jobs(lerobot, ogpo_pi0=f"{OGPO} policy=pi0_tiny policy.chunk=3 policy.denoising_steps=3"),
        *jobs(lerobot, dsrl_pi0="algo=dsrl policy=pi0_tiny policy.chunk=3 algo.update_ratio=0.3"),
    ],
)
def test_an_off_policy_run_updates_and_leaves_a_policy_that_evaluates(tmp_path, arguments):
    assert train(tmp_path / "run", f"{OFF_POLICY} {arguments}")["updates"] > 0
    assert run(vla_rl.eval, tmp_path / "eval", f"{SHORT} policy.path={tmp_path}/run/policy").eval.episodes == 1


def test_rlpd_updates_from_demonstrations(tmp_path, demonstrations):
    assert train(tmp_path, f"{OFF_POLICY} algo=rlpd data.path={demonstrations}")["updates"] > 0


@pytest.mark.parametrize(
    "arguments",
    [*jobs(mini=PPO, residual=f"{OFF_POLICY} algo=residual"), *jobs(lerobot, pi0=f"{PPO} policy=pi0_tiny")],
)
def test_a_resumed_run_ends_as_one_that_never_stopped(tmp_path, arguments):
    train(tmp_path / "whole", f"{arguments} algo.iterations=2")
    train(tmp_path / "parts", f"{arguments} algo.iterations=1")
    halfway = weights(tmp_path / "parts" / "policy")
    assert train(tmp_path / "parts", "run.resume=true algo.iterations=2")["iteration"] == 2

    def distance(one, other):
        return sum(float((one[name].float() - other[name].float()).square().sum()) for name in one) ** 0.5

    whole, parts = (weights(tmp_path / name / "policy") for name in ("whole", "parts"))
    assert distance(parts, whole) < 0.2 * distance(halfway, whole)  # a GPU's sums are not exactly repeatable


@pytest.mark.parametrize(
    "policy",
    [
        *jobs(mini="mini"),
        *jobs(lerobot, pi05="pi05_tiny", smolvla="smolvla_tiny", diffusion="diffusion_tiny"),
        *jobs(openvla, oft="openvla_oft_tiny"),
    ],
)
def test_sft_leaves_a_finite_policy(tmp_path, demonstrations, policy):
    run(vla_rl.sft, tmp_path, f"device=cuda policy={policy} data.path={demonstrations} sft.steps=2 sft.batch_size=4")
    saved = weights(tmp_path / "policy").values()
    assert saved and all(values.isfinite().all() for values in saved)


@pytest.mark.parametrize("policy", [*jobs(mini="mini"), *jobs(lerobot, pi0="pi0_tiny")])
def test_a_server_answers_clients_at_once(policy):
    settings = load_settings(ServeSettings, [f"policy={policy}"])
    spec = settings.sim.spec()
    agent = deploy(settings.policy.load(spec, torch.device("cuda")), settings.sampler)

    def ask(address):
        client = RemoteConfig(url=address).load(spec, torch.device("cpu"))
        return client.act(probe_observation(spec, 1), [Memory(np.random.default_rng(0))])

    with served(agent, spec) as address, ThreadPoolExecutor(3) as clients:
        chunks = np.concatenate(list(clients.map(ask, [address] * 3)))
    assert chunks.shape == (3, agent.chunk, spec.action.size) and np.isfinite(chunks).all()
    assert not any("plain path" in caveat for caveat in agent.policy.caveats)


def test_a_classifier_learns_and_then_judges_a_run(tmp_path):
    for episode in range(8):
        picture(tmp_path / "labels" / "failure" / f"{episode}.png", (episode, 0, 0))
        picture(tmp_path / "labels" / "success" / f"{episode}.png", (200, episode, 0))
    small = "device=cuda classifier.image_size=16 classifier.steps=40 classifier.batch_size=16"
    run(vla_rl.classifier, tmp_path / "judge", f"{small} labels.path={tmp_path}/labels")
    recall = json.loads((tmp_path / "judge" / "summary.json").read_text())["recall"]
    assert recall["count"] == recall["of"] > 0
    assert_learned(train(tmp_path / "run", f"{PPO} reward.path={tmp_path}/judge/classifier"))


@pytest.mark.parametrize("policy", [*jobs(mini="mini"), *jobs(lerobot, pi0="pi0_tiny")])
def test_doctor_finds_the_gpu_and_no_fault(tmp_path, policy):
    pytest.importorskip("av", reason="doctor films its trial")
    diagnosis = run(vla_rl.doctor, tmp_path, f"{PPO} policy={policy}")
    assert torch.cuda.get_device_name() in " ".join(each.text for each in diagnosis.findings)
    assert not diagnosis.faults
