import json
import re
import runpy
from pathlib import Path

import pytest

import vla_rl

pytestmark = [pytest.mark.guide, pytest.mark.slow]

GUIDE = Path(__file__).parents[2] / "docs" / "guides" / "python.md"


def test_the_python_guide_runs_as_one_script_and_its_episode_is_that_of_eval(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```", GUIDE.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    assert len(blocks[0].splitlines()) <= 10
    Path("guide.py").write_text("\n".join(blocks), encoding="utf-8")
    names = runpy.run_path("guide.py", run_name="__main__")
    assert names["trained"].spec.suite == "reach" and 0 < names["risen"] < 0.05

    run = vla_rl.eval(sim={"suite": "reach", "tasks": 0, "slots": 1}, eval={"episodes": 1, "videos": 0})
    row = json.loads((run.dir / "episodes.jsonl").read_text(encoding="utf-8"))
    assert (names["info"]["success"], names["info"]["steps"]) == (row["success"], row["steps"])
