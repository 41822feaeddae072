"""The GPU benchmarks at a small size, and the bounds that they hold the fast path to."""

import json

import pytest

from benchmarks import gpu_counts

pytestmark = [pytest.mark.lerobot, pytest.mark.slow]


@pytest.mark.parametrize(
    ("kind", "device"),
    [("pi05", "cpu"), *(pytest.param(kind, "cuda", marks=pytest.mark.gpu) for kind in ("pi0", "smolvla"))],
)
def test_the_benchmark_gives_every_figure_beside_a_baseline_that_acts_alike(tmp_path, kind, device):
    from benchmarks.gpu import main

    assert main([str(tmp_path / "figures.json"), "--small", "--models", kind, "--device", device]) == 0
    figures = json.loads((tmp_path / "figures.json").read_text())["models"][kind]
    latency, training, update = figures["latency"], figures["training"], figures["update"]
    assert latency["relative_difference"] < {"cpu": 0.01, "cuda": 0.05}[device]
    assert latency["chunk"] == (10 if kind == "smolvla" else 5)
    assert latency["tf32"] == (device == "cuda")
    assert training["actions"] == 2 * 10 and training["metrics"]["iteration"] == 2
    assert 1 / training["actions_per_s"] == pytest.approx(
        sum(1 / s for s in training["actions_per_s_by_phase"].values()), rel=0.05
    )
    assert training["likelihood_gap"] < 0.01 and ("peak_allocated_gib" in training) == (device == "cuda")
    passes = figures["lerobot_passes"]
    assert update["lerobot_s"] == pytest.approx(
        update["chunks"] * passes["chunk_s"]["2"] + 2 * passes["optimiser_step_s"]
    )


def test_the_benchmark_goes_on_past_a_failure(tmp_path, monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "Baseline", lambda *_: 1 / 0)
    assert gpu.main([str(tmp_path / "figures.json"), "--small", "--models", "pi0", "--device", "cpu"]) == 1
    figures = json.loads((tmp_path / "figures.json").read_text())["models"]["pi0"]
    assert (
        figures["failures"] == {"loading": "ZeroDivisionError: division by zero"}
        and figures["training"]["actions"] == 20
    )


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("kind", gpu_counts.KINDS)
def test_a_denoising_step_takes_little_more_than_half_of_lerobots_kernels(tmp_path, kind):
    policy = gpu_counts.load(gpu_counts.write(tmp_path, kind))
    ours, theirs = gpu_counts.count_step(policy), gpu_counts.count_lerobot_step(tmp_path, policy)
    assert 100 < ours.kernels <= 0.55 * theirs.kernels
    assert ours.waits == ours.pageable_uploads == ours.graph_launches == 0


@pytest.mark.gpu
@pytest.mark.pretend
@pytest.mark.parametrize("kind", gpu_counts.KINDS)
def test_nearly_all_matrix_products_of_a_run_can_use_tensor_cores(tmp_path, kind):
    arguments = [*gpu_counts.write(tmp_path / "start", kind, "small"), "algo.epochs=1", "policy.denoising_steps=2"]
    counts = gpu_counts.count_training(arguments, tmp_path / "run")
    assert counts.tensor_core_products >= 0.95 * counts.products > 0
    assert counts.tensor_core_flops >= 0.95 * counts.flops
