"""A second Ray node with logical GPUs, started as ray.cluster_utils does. `ray start` would leave loopback for it."""

import os
import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    gpus, metrics_port = map(int, sys.argv[1:])
    ports = {"node_manager_port": 0, "dashboard_agent_listen_port": 0, "min_worker_port": 0, "max_worker_port": 0}
    resources = {"num_cpus": 1, "num_gpus": gpus, "object_store_memory": 200_000_000}
    address = {"gcs_address": os.environ["RAY_ADDRESS"], "node_ip_address": "127.0.0.1"}
    Node(RayParams(metrics_export_port=metrics_port, include_log_monitor=False, **ports, **resources, **address))
    print("This node will block forever.")
    signal.pause()
