import ipaddress
import json
import os
import re
import subprocess
import sys

import psutil
import pytest

import vla_rl
from tests.distributed.launch import assert_close_run
from tests.distributed.two_nodes import two_nodes
from tests.runs.toy_runs import assert_same_run, rows, train
from tests.survival.faulty import NOTES, plant
from tests.toy_sims import LineConfig, LinesConfig
from tests.toys import ARGUMENTS
from vla_rl.distributed import RayRuntime

pytestmark = pytest.mark.ray
JOB = "sim._target_=tests.survival.faulty.FaultyLine", "sim.workers=2", "sim.groups=2", "algo.iterations=5"


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(NOTES, str(folder := tmp_path_factory.mktemp("notes")))
        yield folder


@pytest.fixture(scope="module")
def local(tmp_path_factory, notes):
    return train(tmp_path_factory.mktemp("local") / "run", *JOB).dir


def test_a_cluster_of_its_own_stays_on_loopback_and_is_gone_afterwards():
    import ray

    from vla_rl.training.cluster.connection import connected

    others = set(psutil.Process().children(recursive=True))
    with connected(None):
        family = set(psutil.Process().children(recursive=True)) - others
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert not [
            each for each in family if any(word.endswith("dashboard/dashboard.py") for word in each.cmdline()[:3])
        ]
        ends = [end.ip for each in family for link in each.net_connections() for end in (link.laddr, link.raddr) if end]
        assert ends and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends), set(ends)
    assert not ray.is_initialized()
    assert not [each for each in psutil.wait_procs(family, timeout=15)[1] if each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def cluster(notes):
    with two_nodes() as nodes:
        yield nodes


def on(cluster, folder, *arguments):
    return train(folder, *JOB, "runtime=ray", f"runtime.address={cluster.address}", *arguments)


def restarts(folder):
    return sum(json.loads(line).get("restarts", 0) for line in (folder / "metrics.jsonl").read_text().splitlines())


def test_actors_go_to_the_nodes_that_they_are_dealt_to(cluster):
    import ray

    from vla_rl.training.cluster import actors as nodes
    from vla_rl.training.cluster import connection

    class Where:
        def node(self):
            return nodes.this_node()

    with connection.connected(cluster.address):
        head, second = nodes.resources("CPU")
        actors = [ray.remote(Where).options(**nodes.among_cores(number, 6)).remote() for number in range(6)]
        assert ray.get([each.node.remote() for each in actors]) == [head] * 3 + [second] * 3


@pytest.mark.parametrize("placement", ["shared", "separate"])
def test_ray_makes_the_local_run_even_as_a_worker_dies(cluster, local, notes, tmp_path, capsys, placement):
    plant(notes, [("killed", "step", 300)])
    summary = on(cluster, tmp_path, f"runtime.placement={placement}")
    assert_same_run(tmp_path, local)
    assert restarts(tmp_path) == 1 and f"After: {summary.after}" in capsys.readouterr().out
    assert vla_rl.train("run.resume=true", f"run.dir={tmp_path}", "runtime=local").after == summary.after


def test_two_learners_make_the_local_ogpo_run(cluster, tmp_path):
    job = "algo=ogpo", "algo.episodes=6", "algo.iterations=2", "algo.warmup_actions=0", "algo.critic_only_updates=10"
    job += "algo.minibatch=16", "algo.learning_rate=1e-3", "eval.episodes=4", "val.episodes=2"
    runtimes = {"local": (), "ray": ("runtime=ray", f"runtime.address={cluster.address}", "runtime.learners=2")}
    for name, runtime in runtimes.items():
        vla_rl.train(*ARGUMENTS, *JOB, *job, *runtime, "eval.videos=0", f"run.dir={tmp_path / name}")
    assert_close_run(tmp_path / "ray", tmp_path / "local", tolerance=1e-3)


def test_a_lost_node_takes_an_inference_actor_and_a_simulator_but_no_episode(cluster, local, notes, tmp_path):
    with cluster.losing_the_second(notes, step=400):
        on(cluster, tmp_path, "runtime.placement=separate")
    assert_same_run(tmp_path, local)
    assert restarts(tmp_path) >= 1


def test_a_lost_learner_has_the_run_go_on_from_its_checkpoint(cluster, local, notes, tmp_path, capsys):
    with cluster.losing_the_second(notes, step=600):
        on(cluster, tmp_path, "runtime.learners=2", "runtime.parallel=fsdp", "sim.workers=1")
    assert re.search("Learner 1 .* The learners are restarted", capsys.readouterr().out)
    assert_close_run(tmp_path, local, tolerance=1e-3)


def test_a_learner_that_is_stuck_is_replaced(cluster, local, notes, tmp_path, capsys):
    plant(notes, [("held", "step", 900)])
    (notes / "hold").touch()
    on(cluster, tmp_path, "sim.workers=0", "runtime.timeout_s=40")
    (notes / "hold").unlink()
    assert "Learner 0 ended no episode and took no step" in capsys.readouterr().out
    assert_same_run(tmp_path, local)


def test_an_actors_process_can_end_while_its_job_is_stuck():
    code = """
import threading
from vla_rl.training.cluster.actors import Host, Surroundings
host = Host(Surroundings.here(), None)
host.become(threading.Event)
host.submit(0, "wait")
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


@pytest.mark.parametrize(("gpus", "seen"), [(0, ["", ""]), (2, ["0", "0"])])
def test_separate_simulators_see_the_gpus_that_they_were_given(cluster, gpus, seen):
    import ray

    from vla_rl.training.cluster.connection import connected
    from vla_rl.training.cluster.simulators import open_simulators

    runtime = RayRuntime(placement="separate", simulator_gpus=gpus)
    with connected(cluster.address), open_simulators(LineConfig(workers=2), runtime, 0, 1) as env:
        actors = [worker._link._actor for worker in env._workers]
        asked = [
            each.__ray_call__.remote(
                lambda _: (os.environ["CUDA_VISIBLE_DEVICES"], ray.get_runtime_context().get_node_id())
            )
            for each in actors
        ]
        found, nodes = zip(*ray.get(asked), strict=True)
    assert list(found) == seen and len(set(nodes)) == 2


@pytest.mark.parametrize(
    ("on_gpu", "gpus", "message"),
    [(True, 0, "simulator_gpus=1 or more, or sim.device=cpu"), (False, 1, "finds no GPU")],
)
def test_a_separate_simulator_may_not_run_on_another_device_than_it_reports(monkeypatch, on_gpu, gpus, message):
    from vla_rl.training.cluster.simulators import require_described_device

    monkeypatch.setattr(LinesConfig, "runs_on_gpu", lambda *_: on_gpu)
    monkeypatch.setattr(LinesConfig, "device", "auto", raising=False)
    with pytest.raises(vla_rl.InputError, match=message):
        require_described_device(LinesConfig(), RayRuntime(placement="separate", simulator_gpus=gpus))
    require_described_device(LinesConfig(), RayRuntime(placement="separate", simulator_gpus=1 - gpus))


def test_stale_episodes_from_two_inference_actors_teach_too(cluster, tmp_path):
    more = "runtime.placement=mixed", "runtime.inference=2", "runtime.staleness=1", "sim.workers=0"
    summary = on(cluster, tmp_path, *more, "algo.iterations=10")
    metrics = rows(tmp_path / "metrics.jsonl")
    assert summary.after.success > summary.before.success + 0.3
    assert "likelihood_gap" in metrics[0] and all(row["behaviour_kl"] > 1e-5 for row in metrics[3:])


def test_what_cannot_work_is_refused_before_anything_is_written(cluster, tmp_path):
    with pytest.raises(vla_rl.InputError, match="need 3 GPUs, and the cluster has 2"):
        on(cluster, tmp_path / "run", "device=cuda", "runtime.learners=3")
    with pytest.raises(vla_rl.InputError, match=r"No Ray cluster answers at runtime\.address=head"):
        on(cluster, tmp_path / "run", "runtime.address=head")
    with pytest.raises(vla_rl.InputError, match="cannot drive the flow head"):
        on(cluster, tmp_path / "run", "sampler=tokens", "sim.workers=0")
    assert not list(tmp_path.iterdir())
