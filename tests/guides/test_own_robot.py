import json
from pathlib import Path

import pyarrow.parquet as pq


def test_a_user_s_robot_is_deployed_scored_and_recorded(reader, monkeypatch):
    answers = iter(["", "y", "", "n"])  # ENTER before each episode, and the verdict after it
    monkeypatch.setattr("builtins.input", lambda prompt: next(answers))
    reader.follow("robot.md", lambda command, arguments: ["robot.max_steps=5"])

    run = Path("runs/mine")
    summary = json.loads((run / "summary.json").read_text("utf-8"))
    assert (summary["eval"]["success"], summary["eval"]["episodes"]) == (0.5, 2)
    assert "This robot has no safety layer." in summary["caveats"]
    rows = sum(pq.read_metadata(file).num_rows for file in run.glob("recorded/data/*/*.parquet"))
    assert rows == 2 * 5  # one for each action
