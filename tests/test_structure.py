"""What import-linter does not check: circles among files, and plug-ins that reach past the public names."""

import ast
import importlib
import sys
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import vla_rl
from tests.runs.toy_runs import train
from tests.toys import ARGUMENTS

ROOT = Path(__file__).parents[1]
PLUG_INS = "policies/vla_rl_policies", "simulators/vla_rl_sims", "real_robot/vla_rl_robot"


@cache
def modules(package):
    """Each module's syntax tree, by its name."""
    base = (ROOT / package).parent
    names = {".".join(file.relative_to(base).with_suffix("").parts): file for file in (ROOT / package).rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(file.read_text(encoding="utf-8")) for name, file in names.items()}


def imports(node):
    """(module, name) of every import that runs, inside functions too."""
    if isinstance(node, ast.ImportFrom):
        yield from ((node.module, each.name) for each in node.names)
    elif isinstance(node, ast.Import):
        yield from ((each.name, None) for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def test_no_files_import_each_other_in_a_circle():
    trees = {name: tree for package in ("vla_rl", *PLUG_INS) for name, tree in modules(package).items()}
    graph = {
        name: {f"{module}.{each}" if f"{module}.{each}" in trees else module for module, each in imports(tree)}
        for name, tree in trees.items()
    }
    assert "vla_rl.training.loop" in list(TopologicalSorter(graph).static_order())


@pytest.mark.parametrize("package", PLUG_INS)
def test_a_plug_in_imports_only_public_names(package):
    used = {
        (node.module, each.name)
        for tree in modules(package).values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "vla_rl"
        for each in node.names
    }
    exported = {module: getattr(importlib.import_module(module), "__all__", ()) for module, _ in used}
    assert used and not [(module, name) for module, name in used if name not in exported[module]]


def listed_files(heading):
    """The files that the numbered list under `heading` in the architecture page links to."""
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split(f"### {heading}\n")[1].split("\n#")[0]
    return [line.split("](../")[1].partition(")")[0] for line in section.splitlines() if line[:1].isdecimal()]


def files_on_the_way(run, stops):
    """The core's files that are on the stack below the loop, whenever a function named in `stops` is called."""
    files, reached = set(), set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_qualname in stops:
            stack, name = [], frame.f_code.co_qualname
            while frame is not None and frame.f_code.co_name != "run_loop":
                stack.append(Path(frame.f_code.co_filename))
                frame = frame.f_back
            if frame is not None:
                reached.add(name)
                files.update(str(each.relative_to(ROOT)) for each in stack if each.is_relative_to(ROOT / "vla_rl"))

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    assert reached == set(stops)
    return files


def test_the_architecture_page_names_the_files_of_a_ppo_iteration(tmp_path):
    stops = "FlowSDE.explore", "gae", "FlowSDE.score", "clipped_policy_loss", "GuardedAdam.step"
    job = "algo.iterations=1", "algo.critic_warmup=0", "algo.episodes=4", "eval.episodes=1", "val.episodes=1"
    listed = listed_files("PPO")
    assert files_on_the_way(lambda: train(tmp_path, *job), stops) == set(listed) and len(listed) <= 8


def test_the_architecture_page_names_the_files_of_a_residual_step(tmp_path):
    stops = "ResidualGuard.assign", "OffPolicyAgent.observe", "ResidualAgent.execute", "Replay.store", "Replay.draw"
    stops += "ResidualTD3.actor_loss", "GuardedAdam.step"
    job = (
        "algo=residual",
        "algo.iterations=3",
        "algo.episodes=24",
        "algo.base_episodes=2",
        "algo.search_episodes=0",
        "algo.critic_skill=null",
    )
    job += "algo.warmup_actions=0", "algo.critic_only_updates=0", "algo.update_ratio=0.05", "eval.episodes=1"
    found = files_on_the_way(lambda: vla_rl.train(*ARGUMENTS, *job, "val.episodes=1", f"run.dir={tmp_path}"), stops)
    listed = listed_files("Residual RL")
    assert found - set(listed_files("PPO")) == set(listed) and len(listed) <= 6
