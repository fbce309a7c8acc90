"""A Ray cluster on loopback, whose nodes have one CPU and a temporary folder each.

It is run from a process of its own, so that the tests' process, like a service, never imports Ray.
"""

import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock


def offline_settings(home):
    """By default Ray asks cloud metadata services, posts usage reports and listens on the outward address."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_ADDRESS": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class LocalCluster:
    def __init__(self, home, connection, settings):
        self._home = home
        self._connection = connection
        self._settings = settings
        self.address = None

    def environment(self):
        """Whatever joins the cluster must start inside this."""
        return mock.patch.dict(os.environ, self._settings)

    def _ask(self, *request):
        self._connection.send(request)
        return self._connection.recv()

    def add(self, name, cpus=1, serves_clients=False, **options):
        """The first node is the head. A task finds its node's name in the variable NODE."""
        (self._home / name).mkdir()
        if serves_clients:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = options["ray_client_server_port"] = probe.getsockname()[1]
        head = self._ask("add", name, str(self._home / name), {"num_cpus": cpus, **options})
        self.address = self.address or (f"ray://127.0.0.1:{port}" if serves_clients else head)
        while serves_clients and not is_listening(port):
            time.sleep(0.1)

    def remove(self, name):
        self._ask("remove", name)

    def living_actors(self):
        return self._ask("actors")

    def pending(self):
        """The requests that the autoscaler would add nodes for."""
        return self._ask("autoscaler")[0]

    def idle_nodes(self):
        """Those that the autoscaler may remove."""
        return self._ask("autoscaler")[1]

    def scratch(self, name):
        return list((self._home / name).glob("aiordd-scratch-*"))

    def blocks(self, name):
        return [block for folder in self.scratch(name) for block in folder.iterdir()]


@contextmanager
def local_cluster(*names):
    # Not pytest's folder, whose name is too long for the sockets that Ray puts there.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        settings = offline_settings(Path(folder))
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, __file__, str(theirs.fileno())]
            keeper = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=os.environ | settings, cwd=folder
            )
        with keeper, ours:
            cluster = LocalCluster(Path(folder), ours, settings)
            for name in names:
                cluster.add(name, resources={"seat": 1})
            yield cluster


def autoscaler_view(cluster, names):
    from ray._raylet import GcsClient
    from ray.autoscaler.v2.sdk import get_cluster_resource_state
    from ray.core.generated.autoscaler_pb2 import NodeStatus

    state = get_cluster_resource_state(GcsClient(cluster.address))
    requests = state.pending_resource_requests
    pending = [dict(each.request.resources_bundle) for each in requests for _ in range(each.count)]
    return pending, {
        names[node.node_id.hex()] for node in state.node_states if node.status == NodeStatus.IDLE
    }


def serve(connection):
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}
    try:
        while True:
            match connection.recv():
                case "add", name, folder, options:
                    variables = {"NODE": name, "TMPDIR": folder}
                    nodes[name] = cluster.add_node(
                        node_name=name, env_vars=variables, include_dashboard=False, **options
                    )
                    connection.send(cluster.address)
                case "remove", name:
                    connection.send(cluster.remove_node(nodes.pop(name), allow_graceful=False))
                case ("autoscaler",):
                    names = {node.node_id: name for name, node in nodes.items()}
                    connection.send(autoscaler_view(cluster, names))
                case ("actors",):
                    actors = cluster.global_state.actor_table(None).values()
                    connection.send({actor["Name"] for actor in actors if actor["State"] != "DEAD"})
    except EOFError:
        pass
    finally:
        for node in reversed(nodes.values()):
            cluster.remove_node(node, allow_graceful=False)


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    serve(Connection(int(sys.argv[1])))
