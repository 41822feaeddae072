import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import yaml

import vla_rl
from vla_rl.cli.main import main
from vla_rl.storage import write_text
from vla_rl_policies.mini.config import BASE

COMMANDS = list(vla_rl.COMMANDS)

# What a user would put for the help's placeholders.
VALUES = {"N": "32", "X": "1.0", "H": "1.5", "FOLDER": "folder", "FILE.yaml": "file.yaml", "PATH": sys.executable}
BY_KEY = {
    "sim=NAME": "sim=tabletop",
    "robot=NAME": "robot=virtual",
    "recipe=NAME": "recipe=reach",
    "run.dir=FOLDER": "run.dir=new",
    "sim.suite=NAME": "sim.suite=stack",
    "sim.suite=[A,B]": "sim.suite=[reach,stack]",
    "sim.tasks=FILE.txt": "sim.tasks=tasks.txt",
    "sim._target_=my_module.MyConfig": "sim._target_=tests.toy_sims.LineConfig",
    "data.conventions=FILE": "data.conventions=libero",
    "robot.cameras.ROLE=SOURCE": "robot.cameras.scene=scene",
    "robot.safety.box_low=[X,Y,Z]": "robot.safety.box_low=[0.3,-0.2,0.05]",
    "robot.safety.box_high=[X,Y,Z]": "robot.safety.box_high=[0.6,0.2,0.4]",
}
# What a command or an argument cannot do without.
NEEDS = {
    "collect": "data.path=new",
    "sft": "data.path=folder",
    "deploy": "robot=virtual",
    "calibrate": "robot=virtual",
    "compare": "runs=[A,B]",
    "export": "policy.path=folder",
    "train data.path=": "algo=residual",
    "sim.protocol=": "sim=libero",
    "policy.train=": "policy=pi0",
    "algo.max_actions=": "algo=residual",
    "runtime.address=": "runtime=ray",
    "runtime.learners=": "runtime=ray",
    "run.resume=": "run.dir=stopped",
    "sim=gymnasium": "sim.suite=MountainCarContinuous-v0 sim.instruction=climb",
    "robot=franka": "robot.instruction=wave",
    "robot=franka_direct": "robot.host=127.0.0.1",
}
# What each command calls once it has its settings. For the others it is `choose_device`.
FIRST_WORK = {
    "calibrate": "Display",
    "collect": "user_path",
    "compare": "read_run_stage",
    "conform": "Display",
    "doctor": "Examination",
    "setup": "Display",
    "sft": "own_device",
    "train": "require_checkpoint",
}


class Accepted(BaseException):
    """The command has built its settings."""


def help_of(command, capsys):
    assert main([command, "--help"]) == 0
    return capsys.readouterr().out


@pytest.fixture
def accepts(tmp_path, monkeypatch):
    """Runs a command as far as its settings, in a folder that holds what the help names."""
    monkeypatch.chdir(tmp_path)
    for folder in ("folder", "runs/first/policy"):
        shutil.copytree(BASE / "mini", tmp_path / folder)
    (tmp_path / "file.yaml").write_text("seed: 1")
    (tmp_path / "tasks.txt").write_text("0")

    def stop(*_):
        raise Accepted

    def run(command, arguments):
        if "run.resume=true" in arguments:
            stored = import_module(f"vla_rl.commands.{command}").load(NEEDS.get(command, "").split(), None)[1]
            write_text(tmp_path / "stopped" / "config.yaml", yaml.safe_dump(stored))
        monkeypatch.setattr(import_module(f"vla_rl.commands.{command}"), FIRST_WORK.get(command, "choose_device"), stop)
        with pytest.raises(Accepted):
            getattr(vla_rl, command)(*arguments)

    return run


def test_help_imports_nothing_but_the_standard_library():
    code = f"""
import sys
before = set(sys.modules)
from vla_rl.cli.main import main
for arguments in [[], ["--help"], ["--version"], *([command, "-h"] for command in {COMMANDS})]:
    assert main(arguments) == 0
print(*sorted(name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.splitlines()[-1] == "vla_rl vla_rl.cli vla_rl.cli.main vla_rl.streams"


def test_the_overview_lists_every_command(capsys):
    assert main([]) == 0
    assert sorted(re.findall(r"^  (\w+)  ", capsys.readouterr().out, re.MULTILINE)) == COMMANDS


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_every_key_choice_and_example_in_a_commands_help_is_accepted(command, accepts, capsys):
    keys, *examples = help_of(command, capsys).split("\n", 1)[1].split("\nExample: ")
    listed = re.findall(r"([\w.]+)=(\S+?)[,;.]?(?=\s)", keys)
    assert listed and examples
    for key, choices in listed:
        for choice in choices.split("|"):
            argument = BY_KEY.get(f"{key}={choice}", f"{key}={VALUES.get(choice, choice)}")
            typed = argument, f"{command} {argument}"
            needed = [text for start, text in NEEDS.items() if any(each.startswith(start) for each in typed)]
            accepts(command, [*" ".join(needed).split(), argument])
    for example in examples:
        program, named, *arguments = shlex.split(example.splitlines()[0])
        assert (program, named) == ("vla-rl", command)
        accepts(command, arguments)


@pytest.mark.parametrize(("typed", "meant"), [("evaluate", "eval"), ("docter", "doctor"), ("Compare", "compare")])
def test_a_misspelt_command_gets_a_suggestion_also_when_help_is_asked_for(typed, meant, capsys):
    assert main([typed, "--help"]) == 2
    assert f"Did you mean '{meant}'?" in capsys.readouterr().err


@pytest.mark.parametrize(("ok", "status"), [(True, 0), (False, 1)])
def test_a_result_that_is_not_ok_is_status_1(monkeypatch, ok, status):
    monkeypatch.setitem(vars(vla_rl), "doctor", lambda: SimpleNamespace(ok=ok))
    assert main(["doctor"]) == status
