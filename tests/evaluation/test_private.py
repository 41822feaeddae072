"""A page and its tables can be published as they are."""

import base64
import re
from pathlib import Path

import pytest

import vla_rl
from tests.evaluation.made_up import suite, write_run
from vla_rl.reports.provenance import public_text, public_values
from vla_rl.reports.run import write_report

PRIVATE = ("Ada Lovelace", "lab-gpu-7", "172.16.0.2", "s3cret", "nfs-scratch", "acme-team")


def everything_in(folder):
    page = (folder / "report.html").read_text()
    embedded = [base64.b64decode(each).decode() for each in re.findall(r'base64,([^"]+)"', page)]
    return "\n".join([re.sub(r'base64,[^"]+"', "", page), *embedded, *map(Path.read_text, folder.glob("tables/*"))])


def test_reports_and_comparisons_hold_no_folder_address_or_secret(tmp_path):
    path, url = "/home/Ada Lovelace/runs/best/policy", "ws://me:s3cret@lab-gpu-7:8000"
    for name, stiffness in (("a", "/nfs-scratch/x/soft.xml"), ("b", "/nfs-scratch/x/hard.xml")):
        settings = {"policy": {"path": path, "url": url}, "robot": {"host": "172.16.0.2", "model": stiffness}}
        settings |= {"logger": {"entity": "acme-team"}, "data": {"path": ["/nfs-scratch/demos"]}}
        facts = {"policy": {"label": f"mini ({path}) at {url}", "chunk": 1, "hash": name}, "settings": settings}
        caveats = ["172.16.0.2 was slow.", "Frames of /nfs-scratch/other/file.mp4 were cut."]
        tasks = suite("s", "10", kwargs=f'{{"model": "{stiffness}"}}')
        write_report(write_run(tmp_path / name, tasks, caveats=caveats, **facts))
    compared = vla_rl.compare(f"runs=[{tmp_path / 'a'},{tmp_path / 'b'}]", f"run.dir={tmp_path / 'both'}")
    for text in map(everything_in, (tmp_path / "a", compared.dir)):
        assert [word for word in (*PRIVATE, str(tmp_path.parent)) if word in text] == []
        assert "…/best/policy" in text and "…/soft.xml" in text and "…/file.mp4" in text


@pytest.mark.parametrize("text", ["Score with sim.renderer=opengl.", "lerobot/pi05_base", "m/s and/or rad/s/s", "a/b"])
def test_other_text_stays(text):
    assert public_text(text) == public_values(text) == text


def test_the_home_folder_never_shows_its_name(monkeypatch):
    monkeypatch.setenv("HOME", "/users/ada")
    assert [public_values(path) for path in ("/users/ada", "/users/ada/policy")] == ["~", "~/policy"]
