"""Run a batch on two Ray worker nodes, and kill one half-way. Start it in a network namespace of its own.

It adds a task, "probe", that tries to reach this cluster's head, which the batch allows by name.
The last argument is the workspace, in which the batch starts.
"""

import json
import subprocess
import sys

from ray.cluster_utils import Cluster
from support.network import bring_up_loopback

bring_up_loopback()
common = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20, "include_dashboard": False}
fast_health_checks = {
    "health_check_period_ms": 500,
    "health_check_initial_delay_ms": 0,
    "health_check_failure_threshold": 8,
}
cluster = Cluster(
    initialize_head=True, head_node_args={"num_cpus": 0, "_system_config": fast_health_checks, **common}
)
node_to_kill, _ = (cluster.add_node(num_cpus=1, **common) for _ in range(2))
with open(sys.argv[2], "a") as file:
    print(json.dumps({"id": "probe", "command": ["curl", "-s", "--noproxy", "", cluster.address]}), file=file)
argv = [sys.argv[1], "batch", *sys.argv[2:], "--ray", cluster.address, "--allow", cluster.address]
with subprocess.Popen(argv, cwd=sys.argv[-1], stdout=subprocess.PIPE, text=True) as batch:
    for number, line in enumerate(batch.stdout):
        print(line, end="", flush=True)
        if number == 2:
            cluster.remove_node(node_to_kill, allow_graceful=False)
cluster.shutdown()
