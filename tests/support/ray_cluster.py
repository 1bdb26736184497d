"""A real Ray cluster on this machine, whose nodes have loopback addresses of their own."""

import itertools
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

HEAD = "127.0.0.1"
_QUICK_TO_MISS_A_NODE = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}


class Nodes:
    """The head, which the driver shares, pretends to two GPUs, and the second to four."""

    def __init__(self, cluster, folder, cpus_each):
        self._cluster, self._numbers, self._cpus = cluster, itertools.count(2), cpus_each
        self._add(HEAD, num_gpus=2, temp_dir=folder, _system_config=_QUICK_TO_MISS_A_NODE)
        self.address = cluster.address
        self.add_second()

    def add_second(self):
        """Each time at a new address. That has an interface of its own, by which gloo is told of it."""
        number = next(self._numbers)
        self.second = f"127.0.0.{number}"
        subprocess.run(f"ip address replace {self.second}/8 dev lo label lo:{number}".split(), check=True)
        self._second_node = self._add(self.second, num_gpus=4)

    def remove_second(self):
        self._cluster.remove_node(self._second_node, allow_graceful=False)

    def _add(self, address, **settings):
        return self._cluster.add_node(
            node_ip_address=address, num_cpus=self._cpus, include_dashboard=False, **settings
        )


def spread_bundles(monkeypatch):
    """Ray would pack a role onto one node, and its workers would then never talk across two."""
    import ray

    place = ray.util.placement_group
    monkeypatch.setattr(ray.util, "placement_group", lambda bundles, strategy: place(bundles, "SPREAD"))


@contextmanager
def two_nodes(cpus_each=2):
    """Ray contacts outside addresses whatever it is told, so it only starts where there are none."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.fail("Ray's tests need a network with nothing but loopback. Use `tests/environments/run ray`.")
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")  # Or it asks which cloud this is.
        for name, value in {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",
        }.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        from ray.cluster_utils import Cluster

        cluster = Cluster(shutdown_at_exit=True)
        try:
            yield Nodes(cluster, f"{folder}/ray", cpus_each)
        finally:
            cluster.shutdown()
