import ast
from graphlib import TopologicalSorter
from pathlib import Path

import vla_rl_robot

ROOT = Path(vla_rl_robot.__file__).parent


def name_of(file):
    return ".".join(file.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


def imported(file, modules):
    """Also inside functions, and for annotations alone."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            for each in node.names:
                yield part if (part := f"{node.module}.{each.name}") in modules else node.module


def test_no_modules_of_the_robot_package_import_each_other_in_a_circle():
    files = {name_of(file): file for file in ROOT.rglob("*.py")}
    graph = {name: set(imported(file, files)) & files.keys() for name, file in files.items()}
    order = list(TopologicalSorter(graph).static_order())  # raises on a circle, and names it
    assert order.index("vla_rl_robot.bridge") < order.index("vla_rl_robot.env")
