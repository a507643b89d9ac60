"""The job file's meaning, its manifest, and a clear error for whatever else a file may hold."""

import json
import tracemalloc
from pathlib import Path

import pytest
import yaml
from commanding import refusal, run, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gbtrees
from gbtrees.backends.dask.spec import ClusterSpec
from gbtrees.cli.job_file import JobFile, read_job
from gbtrees.cli.options import build_parser

TEXT = """\
trainingInput:
  scaleTier: CUSTOM
  workerCount: 3
  parameterServerCount: "2"
  masterType: &small n1-standard-2
  workerType: n1-highmem-8
  parameterServerType: *small
  masterConfig:
    imageUri: example/gbtrees:1
parameters:
  learning_rate: 5e-2
  max_depth: null
  early_stopping: no
  categorical_features: [zip, 2024-01-01]
"""
SPEC = ClusterSpec(
    "CUSTOM",
    workers=3,
    parameter_servers=2,
    master_type="n1-standard-2",
    worker_type="n1-highmem-8",
    parameter_server_type="n1-standard-2",
    image="example/gbtrees:1",
)
PARAMETERS = {
    "learning_rate": 0.05,
    "max_depth": None,
    "early_stopping": False,
    "categorical_features": ["zip", "2024-01-01"],
}
DATA = yaml.safe_load(TEXT) | {"parameters": PARAMETERS}
TRAIN = "train data.csv --target y --model m.gbt --config"
FUZZ = settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_and_json_mean_the_same(encoding):
    write("job.yaml", TEXT.replace("\n", "\r\n").encode(encoding))
    write("job.json", json.dumps(DATA, indent="\t").encode(encoding))
    for source in ("job.yaml", "job.json", json.dumps(DATA)):
        assert read_job(source) == JobFile(SPEC, PARAMETERS)


def test_settings_win_over_the_file_and_no_block_means_no_cluster():
    write("job.yaml", "parameters: {max_depth: 3, n_bags: 2}")
    assert read_job("job.yaml", ["max_depth=None"]) == JobFile(
        None, {"max_depth": None, "n_bags": 2}
    )


def test_the_manifests_command_is_the_same_job():
    write("job.yaml", TEXT)
    given = "data.csv --target 'net price' --model m.gbt --drop a --drop=-b --separator tab -q"
    text = run(f"manifest {given} --config job.yaml --set n_bags=2 --name houses --volume v").out
    document = yaml.safe_load(text)
    pod = document["spec"]["job"]["spec"]
    (container,) = pod["containers"]
    assert (document["metadata"]["name"], container["image"]) == ("houses", SPEC.image)
    assert document["spec"]["cluster"]["spec"]["worker"]["replicas"] == 5
    assert pod["volumes"][0]["persistentVolumeClaim"] == {"claimName": "v"}
    assert container["volumeMounts"][0]["mountPath"] == container["workingDir"]
    options = build_parser().parse_args(container["command"][1:])
    assert (options.command, options.data, options.model) == ("train", "data.csv", "m.gbt")
    assert (options.target, options.drop) == (["net price"], ["a", "-b"])
    assert (options.separator, options.quiet) == ("\t", True)
    job = read_job(options.config)
    assert job.parameters == PARAMETERS | {"n_bags": 2}
    assert vars(job.cluster) == vars(SPEC) | {"image": None}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{j}: &a{j} [*a{j - 1}, *a{j - 1}]\n" for j in range(1, 99))
REFUSED = [
    (
        "trainingInput: {workersCount: 2}",
        "in trainingInput. The nearest valid one is 'workerCount'",
    ),
    ("trainingInput: {masterConfig: {image: a}}", "one is 'imageUri'"),
    ("training_input: {}", "one is 'trainingInput'"),
    ("params: {}", "one is 'parameters'"),
    ("trainingInput: {region: us-central1}", "Only Cloud ML Engine uses it. Remove it"),
    ("trainingInput: {workerConfig: {}}", "uses masterConfig.imageUri"),
    ("parameters: {eta: 0.1}", "use learning_rate"),
    ("parameters: {gamma: 1}", "use min_split_gain"),
    ("parameters: {colsample_bylevel: 1}", "another library's name"),
    ("parameters: {warm_start: true}", "unknown key 'warm_start'"),
    ("scaleTier: BASIC", "belongs in trainingInput"),
    ("trainingInput: {scaleTier: BASIC, workerCount: 2}", "workerCount, use the scale tier CUSTOM"),
    ("trainingInput: {scaleTier: HUGE}", "scaleTier must be one of"),
    ("trainingInput: {scaleTier: CUSTOM, workerCount: true}", "workerCount must be an integer"),
    ("trainingInput: {scaleTier: CUSTOM, workerCount: 1.5}", "workerCount must be an integer"),
    ("trainingInput: {scaleTier: CUSTOM, workerType: [a]}", "workerType must be one short value"),
    ("trainingInput: BASIC", "trainingInput must hold keys"),
    ("[1, 2]", "top level must hold keys"),
    ("", "empty"),
    ("parameters: {}\nparameters: {}", "line 2: the key 'parameters' appears twice"),
    ("parameters: {}\n---\nparameters: {}", "line 2: expected a single document"),
    ("parameters:\n\tn_bags: 1", "line 2"),
    ("? [a]\n: 1", "a key must be a name"),
    ("parameters: !!python/name:os.getcwd ''", "tag"),
    ("parameters: &a {n_bags: *a}", "alias"),
    (BOMB, "line 2: an alias"),
    ("a: &a " + "x" * 50_000 + "\nb: [" + "*a," * 20_000 + "]", "alias"),
    ("[" * 100_000, "nested"),
    ("- " * 50_000, "nested"),
    ("trainingInput: {scaleTier: CUSTOM, workerCount: " + "9" * 100_000 + "}", "one short value"),
    ('a: "\\UFFFFFFFF"', "job.yaml"),
    ("a: \0", "job.yaml"),
]
REFUSED_JSON = [
    ('{"parameters": {}, "parameters": {}}', "appears twice"),
    ('{"parameters": {},\n}', "line "),
    ("[" * 100_000, "nested"),
    ('{"parameters": {"n_bags": ' + "[" * 200 + "]" * 200 + "}}", "nested"),
    ('{"parameters": {"n_bags": ' + "9" * 100_000 + "}}", "too long"),
]
CASES = [("job.yaml", *case) for case in REFUSED] + [("job.json", *case) for case in REFUSED_JSON]


@pytest.mark.parametrize(("name", "text", "cause"), CASES, ids=lambda text: ascii(text[:30]))
def test_a_bad_job_file_gets_a_short_error_with_its_cause(name, text, cause):
    write(name, text)
    message = refusal(f"{TRAIN} {name}")
    assert cause in message and len(message) < 300


def test_a_huge_file_is_refused_without_being_read():
    with Path("job.yaml").open("wb") as file:
        file.truncate(2**26)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="larger than the limit"):
            read_job("job.yaml")
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def assert_read_or_refused(name, content):
    write(name, content)
    try:
        assert isinstance(read_job(name), JobFile)
    except ValueError as error:
        assert type(error) is ValueError and name in str(error) and len(str(error)) < 1000


PIECES = [*"[]{}:,-?&*!|>'\"#%@`\\\n\t 0", "<<", "&a", "*a", "!!", "---", "1e", "\\U", "\0", "é"]
EDITS = st.lists(st.tuples(st.integers(0, 400), st.integers(0, 9), st.sampled_from(PIECES)))


@FUZZ
@given(st.sampled_from(["job.yaml", "job.json"]), EDITS)
def test_an_edited_file_is_read_or_refused(name, edits):
    text = TEXT if name == "job.yaml" else json.dumps(DATA)
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    assert_read_or_refused(name, text)


@FUZZ
@given(st.sampled_from(["job.yaml", "job.json"]), st.binary())
def test_any_bytes_are_read_or_refused(name, content):
    assert_read_or_refused(name, content)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@FUZZ
@given(st.sampled_from(list(DATA["trainingInput"])), VALUES)
def test_a_value_of_any_type_in_training_input_is_read_or_refused(key, value):
    text = yaml.safe_dump({"trainingInput": DATA["trainingInput"] | {key: value}})
    assert_read_or_refused("job.yaml", text)


@pytest.mark.parametrize("value", ["x", -1.5, [[None]], {"a": []}])
def test_every_parameter_of_a_wrong_type_is_refused_by_name(value):
    write("data.csv", "z,y\n" + "1,a\n2,b\n" * 5)
    for name in gbtrees.GBTreesClassifier().get_params().keys() - {"checkpoint_dir", "verbose"}:
        job = json.dumps({"parameters": {"preset": "plain", "verbose": 0, name: value}})
        assert name in refusal(f"{TRAIN} '{job}' -q"), name


def test_no_workers_means_that_the_masters_machine_trains_alone():
    keys = '"scaleTier": "CUSTOM", "workerCount": "0", "masterType": "n1-highmem-8"'
    spec = read_job(f'{{"trainingInput": {{{keys}}}}}').cluster
    assert (spec.workers, spec.worker_type) == (1, "n1-highmem-8")


def test_a_manifest_without_a_volume_says_that_the_model_would_be_lost():
    command = "manifest data.csv --target y --model m.gbt --name houses"
    assert "--volume" in run(command).err
    assert not run(f"{command} --volume v").err
