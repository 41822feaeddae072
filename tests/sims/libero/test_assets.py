"""Finding and downloading assets, against a stand-in for the Hub on this machine."""

import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vla_rl.contracts import Episode, InputError
from vla_rl_sims.libero import LiberoConfig
from vla_rl_sims.libero.assets import FOLDERS, REPOSITORY, local_assets

pytestmark = [pytest.mark.libero, pytest.mark.slow]

COMMIT = "1" * 40
CONTENT = b"<mujoco/>"
WITHOUT_WHEELS = """
import sys
sys.modules["libero_pro_benchmark_assets"] = None
from vla_rl_sims.libero import unavailable
from vla_rl_sims.libero.assets import obtain_assets
"""
PLAN = """
from vla_rl_sims.libero import LiberoConfig
config = LiberoConfig(renderer="none")
config.spec()
for each in config.downloads():
    print(each.name, each.nbytes)
"""


class Hub(BaseHTTPRequestHandler):
    """One dataset with one small file in each asset folder."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        paths = [f"{folder}/model.xml" for folder in FOLDERS]
        blob = hashlib.sha1(b"blob %d\0%s" % (len(CONTENT), CONTENT)).hexdigest()
        if "/resolve/" in self.path:
            body = CONTENT
        elif "/tree/" in self.path:
            files = [{"type": "file", "path": path, "size": len(CONTENT), "oid": blob} for path in paths]
            body = json.dumps(files).encode()
        else:
            siblings = [{"rfilename": path} for path in paths]
            body = json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200 if f"datasets/{REPOSITORY}" in self.path else 404)
        for name, value in (("Content-Length", len(body)), ("ETag", blob), ("X-Repo-Commit", COMMIT)):
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


def hub_at(port):
    return {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HUB_OFFLINE": None, "no_proxy": "127.0.0.1"}


def test_assets_are_downloaded_once_and_only_when_needed(python, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first = python(f"{WITHOUT_WHEELS}{PLAN}print(unavailable()); obtain_assets(None)", **hub_at(server.server_port))
        server.shutdown()
    assert first.returncode == 0, first.stderr
    assert first.stdout.startswith(f"{REPOSITORY} {len(FOLDERS) * len(CONTENT)}\n")
    assert "assets are not on this machine" in first.stdout
    folder = tmp_path / "home" / ".cache" / "vla-rl" / "libero-assets"
    assert (folder / "scenes" / "model.xml").read_bytes() == CONTENT
    again = python(f"{WITHOUT_WHEELS}{PLAN}print(obtain_assets(None))", HF_HUB_OFFLINE="1")
    assert (again.stdout.strip(), again.stderr) == (str(folder), "")


def test_a_silent_hub_is_given_up_within_seconds(python):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        began = time.monotonic()
        done = python(f"{WITHOUT_WHEELS}obtain_assets(None)", **hub_at(silent.getsockname()[1]))
    assert time.monotonic() - began < 20
    message = done.stderr.splitlines()[-1]
    assert "InputError" in message and "sim.assets=DIR" in message


def test_a_folder_without_some_assets_is_refused_with_their_names(tmp_path):
    for name in set(FOLDERS) - {"scenes"}:
        (tmp_path / name).symlink_to(local_assets(None) / name)
    with pytest.raises(InputError, match=r"lacks scenes\."):
        LiberoConfig(assets=str(tmp_path)).open()

    (tmp_path / "scenes").mkdir()
    (tmp_path / "scenes" / "unrelated.txt").touch()
    with (
        LiberoConfig(assets=str(tmp_path), workers=0).open() as env,
        pytest.raises(InputError, match=r"\.xml"),
    ):
        env.reset([0], [Episode("libero_spatial", 0, "test", 0)])
