"""A failure is one line and a status, and every file stays as it was."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commanding import QUICK, attempt, refusal, train, write

import gbtrees

TRAIN = f"train {QUICK} --model m.gbt"


@pytest.fixture(autouse=True)
def files():
    write("data.csv", "size,town,y\n" + "1.5,oslo,a\n2.5,lima,b\n" * 5)
    train("data.csv --target y")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("train data.csv --model x.gbt", "required: --target"),
        (f"{TRAIN} absent.csv --target y", "'absent.csv': No such file"),
        (f"{TRAIN} data.csv --target twon", "The nearest is 'town'"),
        (f"{TRAIN} data.csv --target y --id y", "both --target and --id"),
        (f"{TRAIN} data.csv --target y --drop size --drop town", "no column left"),
        (f"{TRAIN} data.csv --target y --task regression", "has 'a' in line 2"),
        (f"{TRAIN} data.csv --target y --weight town", "has 'oslo' in line 2"),
        (f"{TRAIN} data.csv --target y --set learning_rate=-1", "learning_rate must be"),
        (f"{TRAIN} data.csv --target y --set max_dept=3", "one is 'max_depth'"),
        (f"{TRAIN} data.csv --target y --set max_depth", "must look like"),
        (f"{TRAIN} data.csv --target y --set loss=logloss", "one is 'log_loss'"),
        (f"{TRAIN} data.csv --target size --set class_weight=balanced", "no parameter"),
        (f"{TRAIN} data.csv --target y --encoding klingon", "klingon"),
        ("train data.csv --target y --model ./data.csv", "also an input"),
        ("train data.csv --target y --model no/m.gbt", "folder does not exist"),
        ("train data.csv --target y --model .", "not a regular file"),
        ("predict m.gbt data.csv -o data.csv", "also an input"),
        ("predict m.gbt data.csv -o m.gbt", "also an input"),
        ("predict m.gbt data.csv -o out.csv --id key", "no column 'key'"),
        ("predict m.gbt data.csv --exposure size", "log link"),
        ("predict data.csv m.gbt", "not a gbtrees model file"),
        ("predict m.gbt m.gbt", "a model file, where a table"),
        ("evaluate m.gbt data.csv --target town", "'oslo' in line 2"),
        ("info absent.gbt", "No such file"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("x^y\n1^2\n", f"{TRAIN} bad.csv --target y", "--separator"),
        ("x,y\n1,2\n2,\n", f"{TRAIN} bad.csv --target y", "no value in line 3"),
        ("x,y\n1,0\n2,1\n3,NA\n", f"{TRAIN} bad.csv --target y", "no value in line 4"),
        ("x,y\n1,.5\n2,inf\n", f"{TRAIN} bad.csv --target y", "finite, but is inf in line 3"),
        ("x,y\n1,a\n2,a\n", f"{TRAIN} bad.csv --target y", "'a' in every row"),
        ("x,y,w\n1,a,1\n2,b,-1\n", f"{TRAIN} bad.csv --target y --weight w", "-1 in line 3"),
        ("x,y\n1.5,a\n2.5,b\n3.5.1,b\n", f"{TRAIN} bad.csv --target y", "--categorical"),
        (
            "x,y\n" + "".join(f"1,about {j}\n" for j in range(30)),
            f"{TRAIN} bad.csv --target y",
            "30 different texts",
        ),
        ("size^town\n1^oslo\n", "predict m.gbt bad.csv", "--separator"),
        ("size,city\n1,oslo\n", "predict m.gbt bad.csv -o out.csv", "model: 'town'. Its other"),
        ("size,town\n1,oslo\nbig,oslo\n", "predict m.gbt bad.csv", "'big' in line 3"),
    ],
)
def test_a_mistake_in_the_data_is_named_with_its_line(content, line, cause):
    write("bad.csv", content)
    assert cause in refusal(line)


def test_a_link_to_the_input_is_not_written_through():
    Path("link.csv").symlink_to("data.csv")
    assert "also an input" in refusal("predict m.gbt data.csv -o link.csv")


def test_a_full_disk_leaves_the_earlier_files(monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("out.csv", "earlier")
    monkeypatch.setattr(os, "fsync", fail)
    assert "'out.csv': No space" in refusal("predict m.gbt data.csv -o out.csv")
    assert "'m.gbt': No space" in refusal(f"{TRAIN} data.csv --target size -q")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_saving_leaves_the_earlier_model(number, monkeypatch):
    earlier = Path("m.gbt").read_bytes()
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(number))
    outcome = attempt(f"{TRAIN} data.csv --target size -q")
    assert outcome == (128 + number, "", "gbtrees: interrupted\n")
    assert Path("m.gbt").read_bytes() == earlier
    assert sorted(path.name for path in Path().iterdir()) == ["data.csv", "m.gbt"]


def test_a_closed_pipe_ends_the_process_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    environment = os.environ | {"PYTHONPATH": str(Path(gbtrees.__file__).parents[1])}
    command = [sys.executable, "-m", "gbtrees", "info", "m.gbt"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
