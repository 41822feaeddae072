import http.client
from contextlib import closing, contextmanager

import numpy as np

from tests.toy_sims import LineConfig
from vla_rl.serving.server import ServeConfig, Server, bound


@contextmanager
def served(agent, spec=None, say=print, **settings):
    """Yields the address of a server on loopback."""
    config = ServeConfig(**{"port": 0} | settings)
    with bound(config) as listener, Server(agent, spec or LineConfig().spec(), config, 0, say).serving(listener):
        yield f"ws://127.0.0.1:{listener.getsockname()[1]}"


def at(x=0.0, **others):
    """A message for the policies of the line."""
    return {"images/scene": np.zeros((4, 6, 3), np.uint8), "state/x": np.array([x]), "prompt": "go right"} | others


def health(url):
    with closing(http.client.HTTPConnection(url.removeprefix("ws://"), timeout=60)) as web:
        web.request("GET", "/healthz")
        response = web.getresponse()
        return response.status, response.read().decode()
