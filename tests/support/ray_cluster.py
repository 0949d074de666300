"""Runs a batch on two worker nodes, and kills one half-way. It is started in a network with only loopback."""

import json
import subprocess
import sys

from ray.cluster_utils import Cluster
from support.origins import raise_loopback

raise_loopback()
common = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20, "include_dashboard": False}
quick = {
    "health_check_period_ms": 500,
    "health_check_initial_delay_ms": 0,
    "health_check_failure_threshold": 8,
}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "_system_config": quick, **common})
doomed, _ = (cluster.add_node(num_cpus=1, **common) for _ in range(2))
with open(sys.argv[2], "a") as file:
    print(json.dumps({"id": "probe", "command": ["curl", "-s", "--noproxy", "", cluster.address]}), file=file)
argv = [sys.argv[1], "batch", *sys.argv[2:], "--ray", cluster.address, "--allow", cluster.address]
with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as batch:
    for number, line in enumerate(batch.stdout):
        print(line, end="", flush=True)
        if number == 2:
            cluster.remove_node(doomed, allow_graceful=False)
cluster.shutdown()
