"""Times MLflow's model registry through its own client. It runs in MLflow's environment.

Each line of input names a call and a count. Each line of output is the seconds for one call.
"""

import itertools
import sys
import time

from mlflow import MlflowClient

client = MlflowClient(sys.argv[1], sys.argv[1])
names = [f"adapter-{index}" for index in range(int(sys.argv[2]))]
for name in names:
    client.create_registered_model(name)
    client.create_model_version(name, f"s3://adapters/{name}/0")
    client.set_registered_model_alias(name, "prod", "1")
calls = {
    "resolve": lambda name: client.get_model_version_by_alias(name, "prod"),
    "register": lambda name: client.create_model_version(name, f"s3://adapters/{name}/next"),
}
turns = itertools.cycle(names)
for line in sys.stdin:
    what, count = line.split()
    started = time.perf_counter()
    for _ in range(int(count)):
        calls[what](next(turns))
    print((time.perf_counter() - started) / int(count), flush=True)
