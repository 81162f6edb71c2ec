"""A real Ray cluster of two nodes on loopback. Each node has one core and its own cache directory."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE
from unittest import mock

import psutil

_READY_PREFIX = "Cluster addresses:"


@dataclass(frozen=True)
class RayCluster:
    address: str
    client_address: str
    cache_directories: list[Path]
    process: psutil.Popen
    """The ancestor of all processes of the cluster."""
    has_mount_namespace: bool
    """False on a system without user namespaces, where `hidden_directory` remains readable on the nodes."""


@contextmanager
def start_cluster(directory, hidden_directory):
    """Yield a `RayCluster` whose caches are in `directory`, and whose nodes see `hidden_directory` as empty."""
    from splatkin.io.read import get_cache_directory

    cache_directories = [directory / "head", directory / "worker"]
    for cache_directory in cache_directories:
        shutil.copytree(
            get_cache_directory(), cache_directory, ignore=shutil.ignore_patterns(".*", "cluster", "work", "*-trunk.*")
        )
    mount_script = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
    namespace_command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount_script, hidden_directory]
    has_mount_namespace = bool(shutil.which("unshare")) and not subprocess.run([*namespace_command, "true"]).returncode
    command = [*(namespace_command if has_mount_namespace else []), sys.executable, "-P", __file__, *cache_directories]
    environment = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Restricts Ray to loopback, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    # The path of pytest's temporary directory is too long for a Unix socket.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_directory,
        mock.patch.dict(os.environ, environment),
    ):
        # Without this file in its home directory, Ray queries the metadata services of cloud providers.
        (directory / "ray_bootstrap_config.yaml").write_text("{}")
        node_environment = os.environ | {
            "HOME": str(directory),
            "RAY_TMPDIR": ray_directory,
            "GRPC_ENABLE_FORK_SUPPORT": "0",  # gRPC's fork handlers sometimes crash the child of the ray:// server.
        }
        process = psutil.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=node_environment)
        try:
            ready_line = next(line for line in process.stdout if line.startswith(_READY_PREFIX))
            address, client_address = ready_line.removeprefix(_READY_PREFIX).split()
            yield RayCluster(address, client_address, cache_directories, process, has_mount_namespace)
        finally:
            for descendant in [process, *process.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    descendant.kill()
            process.communicate()


def run_nodes(head_cache_directory, worker_cache_directory):
    """Start the nodes, print their addresses, and wait until standard input closes."""
    from ray.cluster_utils import Cluster  # `ray start` refuses to add a node to a cluster on loopback.

    with socket.create_server(("127.0.0.1", 0)) as server:
        client_port = server.getsockname()[1]
    cluster = Cluster()
    os.environ["SPLATKIN_CACHE"] = head_cache_directory
    cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, ray_client_server_port=client_port)
    os.environ["SPLATKIN_CACHE"] = worker_cache_directory
    cluster.add_node(node_ip_address="127.0.0.1")
    while True:
        with suppress(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", client_port)).close()
            break
        time.sleep(0.05)
    print(_READY_PREFIX, cluster.address, f"ray://127.0.0.1:{client_port}", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    run_nodes(*sys.argv[1:])
