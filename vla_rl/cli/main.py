"""The `vla-rl` program. It imports nothing heavy until it runs a command, so that help is instant."""

import gc
import shlex
import signal
import sys
from collections.abc import Sequence

import vla_rl
from vla_rl.streams import ignore_output_errors

_SWEEP = ("-m", "--multirun")
_SHOW = ("-c", "--cfg")
_RESOLVE = "--resolve"  # Hydra's flag; the settings that are shown are always resolved

_FLAGS = """`vla-rl COMMAND --help` lists its main keys, and with a choice such as sim=libero all of that choice's.
`--cfg job` prints a command's settings and runs nothing. `-m seed=0,1,2` runs one job for each value."""

_HELP = {
    "train": """Improve a policy by online RL.

  sim=tabletop|tabletop_warp|libero|robosuite|maniskill|isaac|isaac_stack|isaac_lift|gymnasium
  sim.suite=NAME|[A,B]  sim.tasks=[0,1]  sim.workers=N  sim.python=PATH
  policy=mini|pi0|pi05|smolvla|diffusion|openvla|openvla_oft, the large ones also with _tiny
  policy.path=FOLDER  policy.chunk=N  policy.train=expert|lora|full  algo=ppo|dppo|grpo
  algo=ogpo|residual|recalibrate|dsrl|rlpd  algo.max_actions=N  data.path=FOLDER  reward.path=FOLDER
  robot=NAME in place of sim
  algo.iterations=N  algo.episodes=N  eval.episodes=N  seed=N  device=auto|cpu|cuda
  run.dir=FOLDER  run.resume=true  run.max_hours=H  logger=wandb|tensorboard  recipe=NAME|FILE.yaml
  runtime.parallel=ddp|fsdp under torchrun, or runtime=ray  runtime.address=auto  runtime.learners=2

Example: vla-rl train sim=libero policy=pi0 sim.suite=libero_object""",
    "eval": """Score a policy on one or more suites, and write a report.

  policy.path=FOLDER  policy.chunk=N  sim=NAME  sim.suite=NAME|[A,B]  sim.tasks=[0,1]|FILE.txt  sim.workers=N
  sim.shift=vision|language|layout|[null,layout], and on LIBERO sim.protocol=standard|lerobot|rlinf
  eval.episodes=N  eval.videos=N  eval.split=test|val|train  eval.shuffle_instructions=true
  reward=env to store returns  run.dir=FOLDER  run.resume=true  seed=N  device=auto|cpu|cuda

Example: vla-rl eval policy.path=runs/first/policy sim.suite=[reach,stack]""",
    "compare": """Compare runs on the episodes that they share, with a paired test.

  runs=[A,B], where A is the baseline. Each is a run's folder, or one stage of it: runs=[A:before,A:after]
  runs=[[A1,A2],[B1,B2]] for several seeds  run.dir=FOLDER

Example: vla-rl compare runs=[runs/before,runs/after]""",
    "doctor": """Check a set-up before a long run, and name the fix for each fault.

  The keys of train, such as sim=NAME  policy.path=FOLDER  recipe=NAME|FILE.yaml  run.dir=FOLDER
  data.path=FOLDER to check against demonstrations  doctor.episodes=N  doctor.expert=false
  The exit status is 1 if it finds a fault.

Example: vla-rl doctor sim=libero policy=pi0""",
    "collect": """Record the successes of a scripted expert, or of a policy, as a LeRobot dataset.

  data.path=FOLDER  data.episodes_per_task=N  data.video=true  sim.suite=NAME  seed=N
  expert.imperfection=X, or policy.path=FOLDER, or robot=NAME to record teleoperation

Example: vla-rl collect sim.suite=insert data.path=data/insert""",
    "sft": """Fine-tune a policy on demonstrations.

  data.path=FOLDER|FILE.hdf5|[A,B]  data.episodes_per_task=N  data.conventions=libero|FILE
  policy.path=FOLDER  policy.train=expert|lora|full
  sft.steps=N  sft.batch_size=N  sft.learning_rate=X  run.dir=FOLDER  run.resume=true

Example: vla-rl sft data.path=data/insert run.dir=runs/insert""",
    "classifier": """Train a success classifier for reward.path, and report its held-out precision and recall.

  labels.path=FOLDER|[A,B], which holds [CAMERA/]success|failure/[EPISODE/]FRAME.png
  or sim=NAME  sim.suite=NAME  labels.episodes=N, and expert.imperfection=X or policy.path=FOLDER
  classifier.cameras=[ROLE]  classifier.state=[FIELD]  classifier.steps=N  run.dir=FOLDER  run.resume=true

Example: vla-rl classifier sim.suite=insert policy=mini_insert run.dir=runs/inserted""",
    "export": """Write a policy as its own library stores it, with adapters merged, and check it.

  policy.path=FOLDER  run.dir=FOLDER

Example: vla-rl export policy.path=runs/first/policy run.dir=exported""",
    "serve": """Answer observations with a policy's actions, over openpi's websocket protocol.

  policy.path=FOLDER  serve.port=N  serve.host=ADDRESS  serve.image_size=N  serve.batch=N
  Any address but loopback needs a key in VLA_RL_API_KEY. policy=remote is the client side.

Example: vla-rl serve policy.path=runs/first/policy""",
    "deploy": """Run a policy on a Franka, record its episodes and write a report.

  robot=franka_ros1|franka_ros2|franka_direct, or to rehearse robot=virtual|virtual_ros1|virtual_ros2
  robot.instruction=TEXT  robot.cameras.ROLE=SOURCE  robot.image_size=N  robot.python=PATH
  robot.safety.dry_run=true  robot.safety.box_low=[X,Y,Z]  robot.safety.box_high=[X,Y,Z]
  robot.teleop.device=spacemouse|gamepad
  policy.path=FOLDER, or policy=remote  eval.episodes=N  reward.path=FOLDER  recipe=FILE.yaml  run.resume=true
  Nothing moves until you arm it. Read docs/robot.md first.

Example: vla-rl deploy robot=virtual eval.episodes=1""",
    "calibrate": """Measure a Franka's lag, tool, force and cameras by small motions, and write a recipe.

  recipe=FILE.yaml, which the new one builds on, or robot=NAME and its keys as for deploy
  calibrate.path=FILE.yaml  calibrate.overwrite=true  calibrate.step_m=0.02
  Nothing moves until you arm it and say go. Read docs/calibration.md first.

Example: vla-rl calibrate robot=virtual""",
    "setup": """Install a simulator that conflicts with this environment in one of its own.

  sim=libero|robosuite|maniskill|isaac|tabletop_warp

Example: vla-rl setup sim=isaac""",
    "conform": """Check that a simulator, such as your own, keeps the environment contract.

  sim=NAME, or sim._target_=my_module.MyConfig, and its keys

Example: vla-rl conform sim=tabletop sim.suite=stack""",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, and return the exit status: 0 done, 2 refused input, 1 anything else."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with ignore_output_errors():
        if command in ("-h", "--help"):
            listed = "\n".join(f"  {name:12}{text.splitlines()[0]}" for name, text in _HELP.items())
            print(f"Usage: vla-rl COMMAND [key=value ...]\n\n{listed}\n\n{_FLAGS}")
        elif command == "--version":
            from importlib import metadata

            print(metadata.version("vla-rl"))
        elif command in _HELP and {"-h", "--help"} & set(rest):
            print(f"Usage: vla-rl {command} [key=value ...]\n\n{_HELP[command]}\nAll keys: docs/configuration.md")
            _list_keys(command, [each for each in rest if "=" in each])
        else:
            return _run(command, rest)
    return 0


def _list_keys(command: str, arguments: Sequence[str]) -> None:
    if not arguments:
        return
    from textwrap import fill

    from vla_rl.config.key_index import chosen_keys

    for choice, keys in chosen_keys(command, arguments).items():
        print(f"\n{choice} has these keys:\n{fill(' '.join(keys), 120, initial_indent='  ', subsequent_indent='  ')}")


def _run(command: str, arguments: Sequence[str]) -> int:
    from vla_rl.contracts import InputError, RunError, unknown
    from vla_rl.distributed.config import launched
    from vla_rl.stop import TERMINATING, handle_signals

    try:
        if command not in _HELP:
            raise unknown("command", command, _HELP)
        if command not in ("train", "sft") and launched() > 1:
            raise InputError(f"Only `train` and `sft` have several learners. Start `{command}` without torchrun.")
        with handle_signals(signal.default_int_handler, *TERMINATING):
            return 0 if _run_jobs(command, arguments) else 1
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        print("Error: Out of memory. Lower the slots, episodes or batch sizes.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 1


def _run_jobs(command: str, arguments: Sequence[str]) -> bool:
    """Run the command once, or for each job of a sweep. Return whether all went well. An error ends a sweep."""
    from vla_rl.commands.sweep import as_recipes, sweep_jobs
    from vla_rl.config.key_index import check_keys
    from vla_rl.contracts import InputError

    arguments, shows = _without_cfg_flag(arguments)
    sweeps = any(each in _SWEEP for each in arguments)
    if (sweeps or shows) and command == "compare":
        raise InputError("`compare` takes neither -m nor --cfg. Name all the runs in runs=[A,B].")
    jobs = sweep_jobs(command, [each for each in arguments if each not in _SWEEP]) if sweeps else [arguments]
    check_keys(command, jobs[0])
    if shows:
        print(as_recipes(command, jobs), end="")
        return True

    went_well = True
    for number, job in enumerate(jobs):
        if sweeps:
            print(f"Job {number + 1} of {len(jobs)}: vla-rl {command} {shlex.join(job)}", flush=True)
            gc.collect()  # frees the last job's model
        result = getattr(vla_rl, command)(*job)
        went_well &= getattr(result, "ok", True)
    return went_well


def _without_cfg_flag(arguments: Sequence[str]) -> tuple[list[str], bool]:
    """Return the other arguments, and whether `--cfg job` was among them."""
    from vla_rl.contracts import InputError

    others, shows, waiting = [], False, iter(arguments)
    for argument in waiting:
        flag, equals, subject = argument.partition("=")
        if flag not in _SHOW:
            others.append(argument)
        elif (subject if equals else next(waiting, None)) == "job":
            shows = True
        else:
            raise InputError(f"{flag} shows only the job's settings. Write `--cfg job`.")
    return [each for each in others if each != _RESOLVE or not shows], shows
