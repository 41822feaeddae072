"""A real Ray cluster of two nodes on loopback, with no dashboard and no usage statistics."""

import threading
import time
from contextlib import contextmanager

from tests.survival.faulty import plant

_NODE = {"num_cpus": 2, "num_gpus": 1, "object_store_memory": 200 * 2**20}
# The GPUs are made up: Ray deals them out all the same.
_QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}


class TwoNodes:
    def __init__(self, cluster):
        self._cluster, self.address = cluster, cluster.address
        self._second = cluster.add_node(**_NODE)

    @contextmanager
    def losing_the_second(self, notes, step):
        """It is killed while a simulator is within that step, and is replaced only afterwards."""
        plant(notes, [("held", "step", step)])
        (hold := notes / "hold").touch()
        over = threading.Event()

        def strike():
            while list(notes.glob("step-*")):
                if over.is_set():
                    return
                time.sleep(0.05)
            self._cluster.remove_node(self._second, allow_graceful=False)
            hold.unlink()

        (striker := threading.Thread(target=strike)).start()
        try:
            yield
        finally:
            over.set()
            striker.join()
            if not hold.exists():
                self._second = self._cluster.add_node(**_NODE)
        assert not hold.exists(), "the step was never reached"


@contextmanager
def two_nodes():
    from ray.cluster_utils import Cluster

    from vla_rl.training.cluster.connection import confined

    with confined():
        cluster = Cluster(True, head_node_args=_NODE | {"include_dashboard": False, "_system_config": _QUICK})
        try:
            yield TwoNodes(cluster)
        finally:
            cluster.shutdown()
