"""Make the archive of files that the first release wrote, with what that release read from them.

    git worktree add ../release b542c8a && cd ../release
    PYTHONPATH=.:policies:simulators:real_robot OMP_NUM_THREADS=1 python CHECKOUT/tests/stored/make.py [robot]

With `robot` it makes a second archive, of runs on the virtual Franka. Both stand for files that users have, so they are
never made again with later code.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import readings
import torch
from readings import CPU, SLIDE

import vla_rl
from vla_rl.commands.deploy import DeploySettings
from vla_rl.config.settings import load_settings
from vla_rl.policy.trained_in import read_seen_starts, read_trained_in, write_trained_in
from vla_rl.runs import environment
from vla_rl_policies.mini.policy import MiniFlow, new_policy

ARCHIVE = Path(__file__).resolve().with_name("b542c8a.tar.xz")
WORK = Path("/tmp/stored")  # runs store absolute paths, so this one names no user or machine
REACH = ("sim.suite=reach", "sim.tasks=0", "sim.image_size=32", "sim.max_steps=20", "sim.workers=0", "sim.slots=4")
TESTED = ("eval.episodes=4", "eval.videos=0", "device=cpu")
VALIDATED = (*TESTED, "val.episodes=4", "val.every=2", "algo.patience=null", "algo.episodes=4")
PPO = (*VALIDATED, "algo.iterations=4", "algo.critic_warmup=1")
OFF_POLICY = (
    *VALIDATED,
    *("algo.iterations=4", "algo.hidden=8", "algo.batch_size=8", "algo.replay_steps=1000"),
    *("algo.warmup_actions=10", "algo.critic_only_updates=2", "algo.image_size=32"),
)
FAMILIES = {
    "pi0": ("policy=pi0_tiny",),
    "pi05": ("policy=pi05_tiny",),
    "smolvla": ("policy=smolvla_tiny",),
    "diffusion": ("policy=diffusion_tiny",),
    "openvla": ("policy=openvla_tiny",),
    "openvla_oft_l1": ("policy=openvla_oft_l1_tiny",),
}


def stopped(command, folder, file, lines, *arguments):
    """Run `command` until `file` exists and has so many `lines`, and then send it SIGTERM."""
    watched, armed = Path(folder) / file, [True]

    def watch(event, _):
        if event == "open" and armed and armed.pop():  # disarmed meanwhile, since reading opens a file too
            if watched.exists() and len(watched.read_text().splitlines()) >= lines:
                os.kill(os.getpid(), signal.SIGTERM)
            else:
                armed.append(True)

    sys.addaudithook(watch)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        getattr(vla_rl, command)(*arguments, f"run.dir={folder}")
    ended = command != "deploy" and (Path(folder) / "summary.json").exists()  # which `deploy` writes in any case
    assert not armed and not ended, f"{folder} was not stopped"


@torch.no_grad()
def coarse(policy):
    """Each weight keeps only its sign, so that its file compresses."""
    for weight in policy.parameters():
        weight.copy_(weight.sign() * weight.abs().mean())
    return policy


def narrow_mini(spec, folder):
    wide = new_policy([spec])
    torch.manual_seed(0)
    Path(folder).mkdir()
    coarse(MiniFlow(replace(wide.architecture, hidden=16), wide.conventions)).save(Path(folder))


def family(name):
    """One step of `sft` gives it statistics."""
    vla_rl.sft(*FAMILIES[name], "data.path=dataset", "sft.steps=1", "sft.batch_size=2", "run.dir=scratch")
    spec = read_trained_in(Path("scratch/policy"))
    config = load_settings(readings.Settings, ["policy.path=scratch/policy"]).policy
    Path(name).mkdir()
    coarse(config.load(spec, CPU)).save(Path(name))
    write_trained_in(Path(name), spec, read_seen_starts(config))
    shutil.rmtree("scratch")


def write():
    from vla_rl_sims.gymnasium import GymnasiumConfig
    from vla_rl_sims.tabletop import TabletopConfig

    vla_rl.collect(*REACH, "data.path=dataset", "data.episodes_per_task=6")
    narrow_mini(TabletopConfig(suite="reach", tasks=0, image_size=32).spec(), "untrained")
    vla_rl.sft("policy.path=untrained", "data.path=dataset", "sft.steps=600", "sft.batch_size=16", "run.dir=sft")
    labels = ("labels.episodes=16", "classifier.steps=30", "classifier.image_size=32", "classifier.cameras=wrist")
    vla_rl.classifier(*REACH, *labels, "run.dir=classifier")

    start = (*REACH, "policy.path=sft/policy")
    vla_rl.train(*start, *PPO, "algo.iterations=2", "run.dir=ppo_finished")
    stopped("train", "ppo_stopped", "metrics.jsonl", 2, *start, *PPO)
    stopped("eval", "eval_stopped", "episodes.jsonl", 4, *start, *TESTED, "eval.episodes=12")
    residual = (*start, "algo=residual", *OFF_POLICY, "data.path=dataset")
    stopped("train", "residual_stopped", "metrics.jsonl", 2, *residual, "reward.path=classifier")
    vla_rl.train(*start, "algo=dsrl", *OFF_POLICY, "algo.iterations=2", "val.episodes=0", "run.dir=dsrl")
    vla_rl.train(
        *REACH, "algo=rlpd", *OFF_POLICY, "data.path=dataset", "algo.iterations=1", "val.episodes=0", "run.dir=rlpd"
    )

    narrow_mini(GymnasiumConfig(suite="stored_env:Slide", instruction="go", max_steps=8).spec(), "box_untrained")
    box = (*SLIDE, "sim.slots=4")
    grpo = ("algo=grpo", *VALIDATED, "algo.iterations=4", "algo.episodes=16", "algo.group_size=4")
    stopped("train", "box_stopped", "metrics.jsonl", 2, *box, "policy.path=box_untrained", *grpo)
    residual = ("algo=residual", *OFF_POLICY, "val.episodes=0", "algo.iterations=2")
    vla_rl.train(*box, "policy.path=box_stopped/policy", *residual, "run.dir=box_residual")
    vla_rl.collect(*box, "policy.path=box_stopped/policy", "data.path=box_dataset", "data.episodes_per_task=2")

    for name in FAMILIES:
        family(name)
    stopped(
        "train",
        "pi0_stopped",
        "checkpoints/000000/counters.json",
        1,
        *REACH,
        "policy.path=pi0",
        *PPO,
        "algo.iterations=2",
    )
    shutil.rmtree("untrained")


def write_robot():
    patient = [f"robot.safety.{name}_timeout=5" for name in ("state", "frame", "policy", "tick")]
    arm = ("robot=virtual", "robot.suite=reach", "robot.tasks=0", "robot.max_steps=4", "robot.image_size=32", *patient)
    arm += ("robot.gain=2", "policy.path=base", "eval.videos=0", "device=cpu")
    narrow_mini(load_settings(DeploySettings, arm[:5]).robot.spec(), "base")
    stopped("deploy", "deploy_stopped", "episodes.jsonl", 1, *arm, "eval.episodes=3")
    small = ("algo.hidden=8", "algo.batch_size=8", "algo.warmup_actions=4", "algo.critic_only_updates=2")
    brief = ("algo.iterations=1", "algo.episodes=2", "algo.learner_timeout_s=60", "eval.episodes=1")
    vla_rl.train(*arm, *small, *brief, "run.dir=residual")


def read():
    runs = ("sft", "ppo_finished", "ppo_stopped", "residual_stopped", "dsrl", "rlpd")
    boxes = ("box_stopped", "box_residual")
    found = {
        "actions": {path: readings.actions(path) for path in (*(f"{run}/policy" for run in runs), *FAMILIES)},
        "received": {run: readings.received(f"{run}/policy", f"{run}_eval") for run in boxes},
        "scores": readings.scores("classifier", "dataset"),
        "demonstrations": readings.demonstrations("dataset"),
        "replay": {run: readings.replay(f"{run}/replay") for run in ("residual_stopped", "dsrl", "rlpd")},
    }
    resumed = {"eval_stopped": readings.resumed("eval", "eval_stopped")}
    for run in ("ppo_finished", "dsrl", "rlpd", "box_residual"):
        resumed[run] = readings.resumed("train", run, "algo.iterations=3")
    for run in ("ppo_stopped", "residual_stopped", "box_stopped", "pi0_stopped"):  # last: one is a base
        resumed[run] = readings.resumed("train", run)
    return found | {"resumed": resumed}


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    assert Path(__file__).resolve().parents[2] not in Path(vla_rl.__file__).resolve().parents, "use the release"
    environment._processor = environment.platform.platform = lambda: "unnamed"
    WORK.mkdir()
    os.chdir(WORK)
    on_robot = sys.argv[1:] == ["robot"]
    (write_robot if on_robot else write)()
    with tarfile.open(ARCHIVE.with_name("b542c8a-robot.tar.xz") if on_robot else ARCHIVE, "w:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path, filter=anonymous)
        if not on_robot:
            Path("expected.json").write_text(json.dumps(read()))  # afterwards, since resuming changes the runs
            archive.add("expected.json", filter=anonymous)
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main()
