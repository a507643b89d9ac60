"""``gbtrees manifest``: a `train` command as a job for the dask-kubernetes operator."""

import json
import re
from argparse import Namespace
from typing import Any

import yaml

from gbtrees.backends.dask.manifest import manifest
from gbtrees.backends.dask.spec import ClusterSpec
from gbtrees.cli.job_file import JobFile, read_job
from gbtrees.cli.output import check_output, say, write_text

_MOUNT = "/data"
_NOT_FOR_TRAIN = ("command", "data", "config", "set", "name", "output", "volume")


class _Dumper(yaml.SafeDumper):
    """Also quotes the texts that Kubernetes, unlike PyYAML, reads as booleans or numbers."""


_Dumper.add_implicit_resolver("!other", re.compile(r"([yYnN]|[-+]?\.?\d[\w.+-]*)$"), None)


def write_manifest(options: Namespace) -> None:
    job = read_job(options.config, options.set)
    check_output(options.output, [options.config, options.data, options.model])
    document = manifest(job.cluster or ClusterSpec(), _command(options, job), options.name)
    if options.volume:
        _mount(document["spec"]["job"]["spec"], options.volume)
    elif not options.quiet:
        say("Without --volume the model is lost with the job's pod, unless you mount a volume.")
    write_text(options.output, yaml.dump(document, Dumper=_Dumper, sort_keys=False))


def _command(options: Namespace, job: JobFile) -> list[str]:
    """The job file is not in the container, so its content goes on the command line."""
    command = ["gbtrees", "train", options.data, f"--config={json.dumps(job.to_dict())}"]
    for name, given in vars(options).items():
        if given and name not in _NOT_FOR_TRAIN:
            flag = "--" + name.replace("_", "-")
            values = given if isinstance(given, list) else [given]
            command += [flag if value is True else f"{flag}={value}" for value in values]
    return command


def _mount(pod: dict[str, Any], claim: str) -> None:
    pod["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
    mounts = [{"name": "data", "mountPath": _MOUNT}]
    pod["containers"][0] |= {"workingDir": _MOUNT, "volumeMounts": mounts}
