"""Ray's own command line, with its nodes confined to loopback."""

from types import SimpleNamespace

from ray.scripts import scripts

from vla_rl.training.cluster.connection import confined

if __name__ == "__main__":
    # The constant that gives nodes a loopback address also makes the command line refuse a second node.
    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    with confined():
        scripts.main()
