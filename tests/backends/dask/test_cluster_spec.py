import json
import pickle

import dask
import pytest

from gbtrees.backends.dask.manifest import manifest
from gbtrees.backends.dask.spec import ClusterSpec, layout_of


@pytest.mark.parametrize(
    ("spec", "counts", "machine"),
    [
        (ClusterSpec(), (1, 0), (1, 3840)),
        (ClusterSpec("STANDARD_1"), (1, 1), (4, 15360)),
        (ClusterSpec("PREMIUM_1"), (1, 4), (4, 15360)),
        (ClusterSpec("CUSTOM", workers=3, parameter_servers=2), (3, 2), (4, 15360)),
        (ClusterSpec("CUSTOM", worker_type="large_model"), (1, 0), (8, 53248)),
        (ClusterSpec("CUSTOM", worker_type="custom-2-5120"), (1, 0), (2, 5120)),
    ],
)
def test_a_tier_fixes_counts_and_machines(spec, counts, machine):
    layout = layout_of(spec)
    assert (layout.n_workers, layout.n_servers) == counts
    assert layout.worker == machine


def test_a_spec_shows_only_its_arguments():
    spec = ClusterSpec()
    assert {name for name in dir(spec) if not name.startswith("_")} == vars(spec).keys()


def test_a_pickled_spec_opens_though_it_lacks_later_fields():
    stored = b"cgbtrees\nClusterSpec\n)\x81}(Vscale_tier\nVCUSTOM\nVworkers\nI3\nub."
    assert pickle.loads(stored) == ClusterSpec("CUSTOM", workers=3)


@pytest.mark.parametrize(
    ("tier", "given", "message"),
    [
        ("BASIC", {"workers": 2}, "workers, use the scale tier CUSTOM"),
        ("PREMIUM_1", {"parameter_servers": 0}, "CUSTOM"),
        ("STANDARD_1", {"master_type": "n1-standard-4"}, "CUSTOM"),
        ("basic", {}, "one of BASIC"),
        ("CUSTOM", {"workers": 0}, "workers must be an integer from 1 to"),
        ("CUSTOM", {"workers": True}, "workers must be"),
        ("CUSTOM", {"parameter_servers": 1.5}, "parameter_servers must be"),
        ("CUSTOM", {"worker_type": "n1-huge-4"}, "worker_type must be like"),
        ("CUSTOM", {"address": 8786}, "address must be text"),
    ],
)
def test_a_wrong_spec_is_refused_by_name(tier, given, message):
    with pytest.raises(ValueError, match=message):
        ClusterSpec(tier, **given)


def test_manifest_has_the_image_and_room_for_both_roles():
    types = {"worker_type": "n1-highcpu-8", "parameter_server_type": "n1-highmem-2"}
    spec = ClusterSpec("CUSTOM", workers=3, parameter_servers=2, image="me/trees:1", **types)
    job = json.loads(json.dumps(manifest(spec, ["gbtrees", "train"], "nightly")))["spec"]
    cluster = job["cluster"]["spec"]
    pods = job["job"], cluster["worker"], cluster["scheduler"]
    master, worker, scheduler = (pod["spec"]["containers"][0] for pod in pods)
    assert {master["image"], worker["image"], scheduler["image"]} == {"me/trees:1"}
    assert master["command"] == ["gbtrees", "train"]
    settings = dask.config.collect_env({entry["name"]: entry["value"] for entry in master["env"]})
    assert dask.config.get("gbtrees.worker-timeout", config=settings) == "10m"
    assert cluster["worker"]["replicas"] == 5
    assert worker["resources"]["limits"] == {"cpu": "8", "memory": "13312Mi"}
    assert cluster["scheduler"]["service"]["selector"]["dask.org/cluster-name"] == "nightly"


def test_manifest_refuses_what_kubernetes_would():
    with pytest.raises(ValueError, match="lower-case"):
        manifest(ClusterSpec(), ["gbtrees"], "My_Job")
    with pytest.raises(ValueError, match="its own scheduler"):
        manifest(ClusterSpec(address="tcp://127.0.0.1:8786"), ["gbtrees"], "job")
