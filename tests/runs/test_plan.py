"""What a run says before it starts, how it forecasts its time, and what it records of the machine."""

import json
from types import SimpleNamespace

import pytest

import vla_rl
from tests.runs.toy_runs import train
from vla_rl.config.settings import load_settings
from vla_rl.contracts.env import Download
from vla_rl.contracts.machine import usable_cores
from vla_rl.training import plan as forecast
from vla_rl.training.plan import Workload, describe_downloads
from vla_rl.training.settings import TrainSettings
from vla_rl_policies.mini import MiniConfig
from vla_rl_sims.tabletop import TabletopConfig

# Two tasks of ten actions.
RUN = ("sim.tasks=[0,1]", "sim.max_steps=10", "eval.episodes=50", "val.episodes=5", "val.every=4", "algo.episodes=8")


def planned(*arguments):
    settings = load_settings(TrainSettings, [*RUN, "algo.iterations=10", *arguments])
    return settings, settings.place.spec()


def test_the_workload_counts_tests_validations_and_iterations():
    # Validations: at the start, after 4 and 8, and after the last.
    assert Workload.of(*planned()) == Workload(100, 80, 40, 100, iterations=10, actions=3200)
    assert Workload.of(*planned("algo=grpo", "algo.sampling_rounds=3")).training == 240
    assert Workload.of(*planned(), tested=30).before == 70
    assert Workload.of(*planned(), done=4) == Workload(0, 48, 20, 100, iterations=6, actions=1680)


def test_a_budget_of_actions_limits_the_iterations_and_their_validations():
    # 300 actions are left, for three iterations of 80. Only the last is validated.
    left = Workload.of(*planned("algo=residual", "algo.max_actions=500"), done=0, trained=200)
    assert left == Workload(0, 24, 10, 100, iterations=3, actions=240 + 1100, by_budget=True)


def test_the_plan_comes_before_any_download_or_simulator(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise vla_rl.RunError("started")

    tokenizer = Download("the tokenizer", "owner/words", 21 * 2**20, gated=True)
    monkeypatch.setattr(MiniConfig, "downloads", lambda *_: (tokenizer,))
    monkeypatch.setattr(MiniConfig, "load", refuse)
    monkeypatch.setattr(TabletopConfig, "downloads", lambda _: (Download("the assets", "owner/meshes", 3 * 2**29),))
    monkeypatch.setattr(TabletopConfig, "open", refuse)
    with pytest.raises(vla_rl.RunError, match="started"):
        vla_rl.train(*RUN, "algo.iterations=10", f"run.dir={tmp_path / 'run'}")
    assert capsys.readouterr().out.splitlines() == [
        "Will fetch the tokenizer, owner/words (21 MiB).",
        "Will fetch the assets, owner/meshes (1.5 GiB).",
        "Needs access to owner/words: accept its terms on its Hugging Face page, and run `hf auth login`.",
        "Will play up to 320 episodes and 3,200 actions: 100 to test before training, 80 to train in 10 iterations, "
        "40 to validate, 100 to test after training.",
    ]


def test_a_download_may_be_of_unknown_size():
    assert describe_downloads([Download("the checkpoint", "a/b")]) == ["Will fetch the checkpoint, a/b (size unknown)."]


def test_a_resumed_run_plans_what_is_left_and_each_job_is_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(forecast, "_WINDOW_S", 0.0)
    train(folder := tmp_path / "run", "algo.iterations=3", "sim.slots=4", "sim.workers=0")
    said = capsys.readouterr().out
    assert said.index("Forecast from the first steps") < said.index("Before:") < said.index("Forecast from iteration 1")
    assert "slots 4, workers 0, groups 1" in said

    stored = json.loads((file := folder / "environment.json").read_text())
    (first,) = stored.pop("jobs")
    assert first["chosen"].items() >= {"cores": usable_cores(), "threads": 1, "slots": 4, "workers": 0}.items()
    file.write_text(json.dumps(stored))  # as an earlier version wrote it
    vla_rl.train(f"run.dir={folder}", "run.resume=true", "algo.iterations=4", "sim.workers=1")
    plan = capsys.readouterr().out.splitlines()[0]
    assert "32 to train in 1 iteration," in plan and "before" not in plan
    vla_rl.train(f"run.dir={folder}", "run.resume=true", "algo.iterations=5", "sim.workers=0")
    now = json.loads(file.read_text())
    assert [job["chosen"]["workers"] for job in now.pop("jobs")] == [1, 0] and now == stored


def forecasting(*arguments, learners=1):
    said, clock = [], SimpleNamespace(now=0.0)
    settings, spec = planned(*arguments)
    algorithm = SimpleNamespace(warming_up=lambda done: "algo.critic_warmup" if done <= 2 else None)
    display, workload = SimpleNamespace(say=said.append), Workload.of(settings, spec)
    return forecast.Forecast(settings, spec, workload, algorithm, learners, display, lambda: clock.now), clock, said


def test_the_first_steps_give_one_forecast_without_their_warm_up():
    timed, clock, said = forecasting("run.max_hours=0.01", learners=2)
    for seconds in [100, 50, 50] + [1] * 20:
        clock.now += seconds
        timed.on_actions(10)
    (line,) = said  # after eight steps of both learners: (3200 - 160) / 20 seconds
    assert "at 20 actions a second: 0:02:32 more" in line and "leaves out the updates" in line
    assert "run.max_hours=0.01" in line


def test_iterations_refine_it_until_one_has_updated_the_policy():
    timed, _, said = forecasting()
    for number, update_s in enumerate([1, 1, 12, 99], start=1):
        row = {
            "env_steps": 100,
            "episodes": 8,
            "simulate_s": 5,
            "infer_s": 3,
            "update_s": update_s,
            "validate_s": 77,
            "wall_s": 999,
        }
        timed.on_iteration(number, row)
    first, second = said  # an episode takes 1 s, and 130 are left to evaluate
    assert "another 0:03:31: 9 iterations of 9 s, and 0:02:10 of evaluation" in first and "algo.critic_warmup" in first
    assert "iteration 3: another 0:04:30: 7 iterations of 20 s" in second and "leaves out" not in second
