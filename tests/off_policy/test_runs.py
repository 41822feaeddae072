import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

import vla_rl
from tests.off_policy.toys import COUNTING, DARTS, FLOW, LINE, CountingConfig, DartsConfig, interrupt_after, start
from tests.runs.test_training import assert_same_run, rows
from vla_rl.algorithms import ResidualConfig
from vla_rl.contracts import InputError
from vla_rl.data.config import DataConfig
from vla_rl.training.loop import run_iteration
from vla_rl_policies.mini.config import BASE

pytestmark = pytest.mark.slow
SMALL = "device=cpu eval.videos=0 eval.episodes=20 val.episodes=10 val.every=3 algo.hidden=32 algo.batch_size=32"
# With one slot, no batch depends on which episodes an interruption left to play.
QUICK = f"{SMALL} sim.slots=1 algo.episodes=16 algo.warmup_actions=150"
QUICK += " algo.critic_only_updates=60 algo.actor_learning_rate=3e-3"
ACTOR_ALONE = "algo=residual algo.base_episodes=0 algo.critic_skill=null"
JOBS = {
    "residual": f"{QUICK} {LINE} {FLOW} algo=residual algo.max_actions=800 algo.bound=0.6 algo.search_episodes=48",
    "black box": f"{QUICK} {LINE} {COUNTING} {ACTOR_ALONE} algo.max_actions=800 algo.replay_steps=250 algo.hidden=128",
    # The penalty leaves the network nothing to do.
    "gain": f"{QUICK} {LINE} {COUNTING} {ACTOR_ALONE} algo.max_actions=800 algo.gain_bound=1 algo.penalty=100"
    " algo.bound=0.6 algo.warmup_actions=300 algo.critic_only_updates=300",
    "dsrl": f"{QUICK} {LINE} {FLOW} algo=dsrl algo.max_actions=800 algo.update_ratio=1",
}
MINI = f"{SMALL} sim.suite=insert sim.workers=0 sim.max_steps=6 eval.episodes=2 val.episodes=0 algo.iterations=2"
MINI += " algo.episodes=2 algo.warmup_actions=0 algo.critic_only_updates=0"


def train(folder, arguments):
    return vla_rl.train(*arguments.split(), f"run.dir={folder}")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    runs = {}
    return lambda job: runs.get(job) or runs.setdefault(job, train(tmp_path_factory.mktemp("run"), JOBS[job]))


@pytest.fixture(scope="module")
def throws(tmp_path_factory):
    return vla_rl.collect(DARTS, f"data.path={tmp_path_factory.mktemp('data') / 'throws'}", "data.episodes_per_task=20")


@pytest.fixture(scope="module")
def insertions(tmp_path_factory):
    where = f"data.path={tmp_path_factory.mktemp('data') / 'insertions'}"
    return vla_rl.collect("sim.suite=insert", "sim.workers=0", where, "data.episodes_per_task=1")


def assert_evaluates_as_trained(summary, folder, *arguments):
    again = vla_rl.eval(f"policy.path={summary.dir / 'policy'}", "eval.videos=0", f"run.dir={folder}", *arguments)
    after = [row | {"stage": "eval"} for row in rows(summary.dir / "episodes.jsonl") if row["stage"] == "after"]
    assert rows(again.dir / "episodes.jsonl") == after


@pytest.mark.parametrize("job", JOBS)
def test_it_learns_within_its_budget_and_leaves_an_ordinary_policy(finished, tmp_path, job):
    summary = finished(job)
    assert summary.before.success < 0.3 and summary.after.success > 0.9
    assert 800 - 16 * 6 < summary.env_steps <= 800
    assert_evaluates_as_trained(summary, tmp_path, LINE, "eval.episodes=20", "device=cpu")


def test_rlpd_learns_to_aim_from_pixels(throws, tmp_path):
    job = f"{SMALL} {DARTS} algo=rlpd data.path={throws} algo.episodes=32 algo.warmup_actions=0 algo.max_actions=960"
    job += " algo.update_ratio=1 algo.random_shift=0 algo.actor_learning_rate=1e-3 eval.episodes=50 val.episodes=50"
    summary = train(tmp_path / "run", job)
    assert summary.before.success < 0.45 and summary.after.success >= 0.9
    assert_evaluates_as_trained(summary, tmp_path / "again", DARTS, "eval.episodes=50", "device=cpu")


def test_updates_keep_to_the_ratio_once_the_warm_up_is_over(finished):
    metrics = rows(finished("residual").dir / "metrics.jsonl")
    assert metrics[0]["env_steps"] < 150 <= metrics[1]["env_steps"] and metrics[0]["updates"] == 0
    for row in metrics[1:]:
        assert row["updates"] == 60 + (row["env_steps"] - metrics[0]["env_steps"]) // 2


def test_a_full_replay_keeps_no_more_on_disk_than_its_last_two_checkpoints_hold(finished):
    folder = finished("black box").dir
    states = sorted(folder.glob("checkpoints/*/algorithm.safetensors"))[-2:]
    (earlier, _), (oldest, following) = (load_file(state)["replay:episodes"].tolist() for state in states)
    assert 250 - 7 < rows(folder / "metrics.jsonl")[-1]["replay_steps"] + following - oldest <= 250
    assert earlier > 0 and len(list((folder / "replay" / "episodes").iterdir())) == following - earlier


@pytest.mark.parametrize(("job", "episodes"), [("residual", 20), ("black box", 85), ("gain", 85), ("dsrl", 70)])
def test_an_interruption_loses_no_finished_episode_and_changes_nothing(finished, tmp_path, monkeypatch, job, episodes):
    whole = finished(job)
    stored = interrupt_after(episodes, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, JOBS[job])
    train(tmp_path, "run.resume=true algo.replay_on_disk=true")
    assert sorted(stored) == list(range(16 * len(rows(tmp_path / "metrics.jsonl"))))  # each was played once
    assert_same_run(tmp_path, whole.dir)


def test_a_residuals_critics_choose_among_its_bases_chunks_in_training_and_afterwards(finished, tmp_path):
    job = f"{QUICK} {LINE} {FLOW} {ACTOR_ALONE} algo.max_actions=500 algo.bound=0.001"  # too little to correct anything
    chosen, plain = (
        train(tmp_path / "chosen", f"{job} algo.best_of=16"),
        train(tmp_path / "plain", f"{job} val.episodes=0"),
    )
    assert plain.after.success < 0.3 and chosen.after.success > 0.7
    assert_evaluates_as_trained(chosen, tmp_path / "again", LINE, "eval.episodes=20", "device=cpu")
    short = LINE, "eval.episodes=20", "eval.videos=0", "policy.best_of=16"
    assert (
        vla_rl.eval(*short, f"policy.path={plain.dir / 'policy'}", f"run.dir={tmp_path / 'later'}").eval.success > 0.6
    )
    for other, message in (("black box", "counting is a black box"), ("dsrl", "has none")):
        with pytest.raises(InputError, match=message):
            vla_rl.eval(*short, f"policy.path={finished(other).dir / 'policy'}", f"run.dir={tmp_path / other}")


@pytest.mark.parametrize("algo", ["ppo", "grpo algo.sampling_rounds=1"])
def test_an_on_policy_run_keeps_to_its_budget_too(tmp_path, algo):
    job = f"{LINE} {FLOW} algo={algo} algo.episodes=16 val.episodes=0 eval.episodes=1 eval.videos=0"
    assert 400 - 16 * 6 < train(tmp_path, f"{job} algo.max_actions=400").env_steps <= 400
    assert 600 - 16 * 6 < train(tmp_path, "run.resume=true algo.max_actions=600").env_steps <= 600


def test_raising_the_budget_equals_never_stopping(finished, tmp_path):
    train(tmp_path, f"{JOBS['dsrl']} algo.max_actions=400")
    train(tmp_path, "run.resume=true algo.max_actions=800")
    assert_same_run(tmp_path, finished("dsrl").dir)


def test_half_of_a_batch_is_demonstrated_and_knows_what_the_base_would_have_done(throws, tmp_path):
    config, sim = ResidualConfig(noise=0.1), DartsConfig()
    algorithm = start(config, sim.spec(), tmp_path, CountingConfig(speed=5.0), DataConfig(path=str(throws)))
    with sim.open() as env:
        run_iteration(algorithm, env, 0)
    batch = algorithm.buffers.draw(64, torch.Generator().manual_seed(0))
    shown = batch.reward == 1  # the base throws far beyond every dot
    assert shown.sum() == 32 and not batch.discount[shown].any()
    assert batch.encoded.base.tolist() == [[1.0, 0.0]] * 64
    columns = batch.encoded.frames[shown][:, 0, 7, :, 0].argmax(dim=1) + 1
    torch.testing.assert_close(batch.choice[shown][:, 0], (columns - 7.5) / 8)


@pytest.mark.parametrize(
    "job",
    [
        f"{ACTOR_ALONE} data.path={{data}} algo.value_head=hl_gauss policy=mini_token",
        f"{ACTOR_ALONE} algo.encoder=trained algo.image_size=32 algo.replay_on_disk=true",
        "algo=dsrl policy=mini_diffusion algo.encoder=trained algo.base_episodes=2",
        "algo=rlpd data.path={data} algo.encoder=frozen",
    ],
)
def test_each_variant_trains_on_the_tabletop_and_its_folder_can_move(insertions, tmp_path, job):
    data = shutil.copytree(insertions, tmp_path / "data")
    train(tmp_path / "run", f"{MINI} {job.format(data=data)}")
    shutil.rmtree(data)
    summary = train((tmp_path / "run").rename(tmp_path / "moved"), "run.resume=true algo.iterations=3")
    assert "policy_loss" in rows(summary.dir / "metrics.jsonl")[2]
    sim = ("sim.suite=insert", "sim.workers=0", "sim.max_steps=6", "eval.episodes=2")
    assert_evaluates_as_trained(summary, tmp_path / "again", *sim)


def test_demonstrations_of_another_size_serve_our_encoder_and_not_a_base(tmp_path):
    data = vla_rl.collect(
        "sim.suite=reach",
        "sim.image_size=32",
        "sim.workers=0",
        "data.episodes_per_task=1",
        f"data.path={tmp_path / 'small'}",
    )
    assert train(tmp_path / "run", f"{MINI} sim.suite=reach algo=rlpd data.path={data}").env_steps > 0
    with pytest.raises(InputError, match=r"\(32, 32\) there and \(64, 64\) here \(sim.image_size=32 would match"):
        train(tmp_path / "refused", f"{MINI} sim.suite=reach algo=residual data.path={data}")


def test_a_run_resumes_where_its_networks_random_start_would_round_otherwise(tmp_path, monkeypatch):
    train(tmp_path, f"{JOBS['residual']} algo.iterations=1")
    monkeypatch.setattr("vla_rl.algorithms.off_policy.algorithm.derive_seed", lambda *_: 7)
    assert train(tmp_path, "run.resume=true algo.iterations=2").env_steps > 150


def test_a_recipe_that_names_the_base_also_evaluates_the_result(tmp_path):
    summary = train(tmp_path / "run", f"recipe=mini_dppo algo=residual {MINI}")
    sim = ("sim.suite=insert", "sim.workers=0", "sim.max_steps=6", "eval.episodes=2")
    assert_evaluates_as_trained(summary, tmp_path / "again", "recipe=mini_dppo", *sim)


def test_a_result_can_be_the_base_of_a_further_residual(finished, tmp_path):
    first = finished("dsrl")
    second = train(
        tmp_path / "run", f"{QUICK} {LINE} algo=residual algo.iterations=1 policy.path={first.dir / 'policy'}"
    )
    assert second.before == first.after
    assert "within algo.warmup_actions" in " ".join(json.loads((second.dir / "summary.json").read_text())["caveats"])
    assert_evaluates_as_trained(second, tmp_path / "again", LINE, "eval.episodes=20")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("algo=residual data.path={throws}", "throws do not fit sim=tabletop: action size is 2 there and 7 here"),
        ("algo=residual algo.bounds=[1,1]", "must be 7 numbers"),
        ("algo=residual data.path={insertions} sim.suite=stack", "are of other tasks, such as 'insert the peg"),
        ("algo=rlpd", "data.path is None, but it must be demonstrations"),
        (f"algo=rlpd data.path={{insertions}} policy.path={BASE / 'mini'}", "algo=rlpd starts from nothing"),
        ("algo=dsrl data.path={insertions}", "takes no demonstrations"),
        ("algo=ppo data.path={insertions}", "Run `sft` on them first"),
        ("algo=dsrl policy=mini_token", "mini_token .* has none to steer. Use algo=residual"),
        ("algo=residual algo.max_actions=100", "at least the 800 actions"),
        ("algo=grpo algo.max_actions=2000", "at least the 2400 actions"),
        ("algo=residual algo.encoder=trained algo.lookahead=true", "false with a trained encoder"),
        ("algo=residual algo.replay_steps=50", "at least 51"),
        ("algo=residual algo.critic_subset=5", "at most the 2 of algo.critics"),
        ("algo=residual algo.encoder=trained algo.replay_steps=1e8 algo.max_actions=1e8", "algo.replay_on_disk=true"),
        ("algo=residual policy=off_policy", "the policy/ folder of an off-policy run"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(throws, insertions, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        typed = arguments.format(throws=throws, insertions=insertions)
        train(tmp_path / "run", f"sim.suite=insert sim.workers=0 algo.episodes=16 {typed}")
    assert not (tmp_path / "run").exists()


def test_demonstrations_with_the_same_size_and_another_meaning_are_refused_by_field(insertions, tmp_path):
    data = shutil.copytree(insertions, tmp_path / "slow")
    for stored in data.rglob("*.json"):
        stored.write_text(stored.read_text().replace('"frame": "base"', '"frame": "tool"'))
    with pytest.raises(InputError, match=r"slow do not fit .* action frame is tool there and base here"):
        train(tmp_path / "run", f"sim.suite=insert sim.workers=0 algo=rlpd data.path={data}")


@pytest.mark.parametrize(
    ("command", "argument", "message"),
    [
        ("train", "algo=ppo", "On-policy RL needs a policy's own network"),
        ("train", "algo=dsrl", "has none to steer"),
        ("train", "algo=residual algo.encoder=frozen", "which a black box does not expose"),
        ("export", "device=cpu", "export needs a policy's own network"),
    ],
)
def test_a_result_is_a_black_box_to_what_needs_a_network(finished, tmp_path, command, argument, message):
    with pytest.raises(InputError, match=message):
        path = f"policy.path={finished('residual').dir / 'policy'}"
        getattr(vla_rl, command)(LINE, path, *argument.split(), f"run.dir={tmp_path / 'run'}")


@pytest.mark.parametrize("lost", ["actor.safetensors", "base/toy.safetensors", "inputs"])
def test_a_damaged_result_is_named(finished, tmp_path, lost):
    folder = shutil.copytree(finished("residual").dir / "policy", tmp_path / "policy")
    if lost == "inputs":
        manifest = folder / "vla_rl.json"
        manifest.write_text(manifest.read_text().replace("vector_size", "size"))
    else:
        (folder / lost).unlink()
    with pytest.raises(InputError, match="is missing, truncated or damaged"):
        vla_rl.eval(LINE, f"policy.path={folder}", f"run.dir={tmp_path / 'run'}")


def test_a_result_is_evaluated_with_the_sampler_that_it_was_trained_with_and_refuses_another(tmp_path):
    trained = train(tmp_path / "run", f"{JOBS['residual']} algo.iterations=1 sampler.noise=0.123")
    given = LINE, f"policy.path={trained.dir / 'policy'}", "eval.episodes=1", "eval.videos=0"
    with pytest.raises(InputError, match="sampler would have no effect, since an off-policy result acts with"):
        vla_rl.eval(*given, "sampler=tokens", f"run.dir={tmp_path / 'refused'}")
    scored = vla_rl.eval(*given, f"run.dir={tmp_path / 'scored'}")
    assert yaml.safe_load((scored.dir / "config.yaml").read_text())["sampler"]["noise"] == 0.123
    assert "noise: 0.123" in (scored.dir / "report.html").read_text()
    assert vla_rl.eval("run.resume=true", f"run.dir={scored.dir}").eval == scored.eval


def test_a_run_stores_the_discount_that_it_chose(tmp_path):
    train(tmp_path, f"{JOBS['residual']} algo.iterations=1 algo.episodes=2 sim.max_steps=250")
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["algo"]["gamma"] == 0.99
