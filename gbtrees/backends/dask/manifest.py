"""A job as a ``DaskJob``, the resource that the dask-kubernetes operator runs."""

import re
from typing import Any

from gbtrees.backends.dask.spec import ClusterLayout, ClusterSpec, Machine, layout_of

_DEFAULT_IMAGE = "gbtrees:latest"  # as docs/cluster.md builds it from the Dockerfile
_MAX_NAME = 63 - len("-scheduler")  # the operator names a service after the job
_PORT, _PORT_NAME = 8786, "tcp-comm"  # the operator expects both
_PATIENCE = {"name": "DASK_GBTREES__WORKER_TIMEOUT", "value": "10m"}  # pods may wait for nodes
_SCHEDULER = Machine(1, 2048)  # it sees no rows and no histograms


def manifest(spec: ClusterSpec, command: list[str], name: str) -> dict[str, Any]:
    """Return the job that runs `command` beside a cluster of the size that `spec` gives.

    The operator puts the scheduler's address in ``DASK_SCHEDULER_ADDRESS``, where a fit whose
    `spec` has no address finds it. A ``DaskJob`` has one group of pods for workers and parameter
    servers alike, so each pod is large enough for either.
    """
    if len(name) > _MAX_NAME or not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
        raise ValueError(
            f"A job's name must be at most {_MAX_NAME} lower-case letters, digits and hyphens, "
            f"start with a letter and not end with a hyphen; found {name!r}."
        )
    if spec.address is not None:
        raise ValueError(
            f"A manifest starts its own scheduler, so it cannot use the address {spec.address!r}."
        )
    image = spec.image or _DEFAULT_IMAGE
    layout = layout_of(spec)
    # Kubernetes replaces $(NAME) in a command by a variable, and $$ by $.
    command = [word.replace("$", "$$") for word in command]
    job = _container("job", image, command, layout.master) | {"env": [dict(_PATIENCE)]}
    return {
        "apiVersion": "kubernetes.dask.org/v1",
        "kind": "DaskJob",
        "metadata": {"name": name},
        "spec": {
            "job": {"spec": {"restartPolicy": "Never", "containers": [job]}},
            "cluster": {
                "spec": {"worker": _workers(layout, image), "scheduler": _scheduler(name, image)}
            },
        },
    }


def _workers(layout: ClusterLayout, image: str) -> dict[str, Any]:
    machine = layout.worker
    if layout.n_servers:
        machine = Machine(*map(max, machine, layout.server))
    command = ["dask", "worker", "--name", "$(DASK_WORKER_NAME)", "--no-dashboard"]
    command += ["--nthreads", str(machine.n_threads), "--memory-limit", f"{machine.mebibytes}MiB"]
    return {
        "replicas": layout.n_workers + layout.n_servers,
        "spec": {"containers": [_container("worker", image, command, machine)]},
    }


def _scheduler(name: str, image: str) -> dict[str, Any]:
    command = ["dask", "scheduler", "--port", str(_PORT), "--no-dashboard"]
    container = _container("scheduler", image, command, _SCHEDULER) | {
        "ports": [{"name": _PORT_NAME, "containerPort": _PORT, "protocol": "TCP"}],
        "readinessProbe": {"tcpSocket": {"port": _PORT_NAME}, "periodSeconds": 5},
    }
    return {
        "spec": {"containers": [container]},
        "service": {
            "type": "ClusterIP",
            "selector": {"dask.org/cluster-name": name, "dask.org/component": "scheduler"},
            "ports": [
                {"name": _PORT_NAME, "protocol": "TCP", "port": _PORT, "targetPort": _PORT_NAME}
            ],
        },
    }


def _container(name: str, image: str, command: list[str], machine: Machine) -> dict[str, Any]:
    size = {"cpu": str(machine.n_threads), "memory": f"{machine.mebibytes}Mi"}
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": list(command),
        "resources": {"requests": size, "limits": dict(size)},
    }
