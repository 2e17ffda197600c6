import pickle

import pytest

import gpupin
from gpupin.base.units import GIB, parse_duration, parse_size
from gpupin.gpus.placement.request import make_request


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("run --gpus 0 true", "--on 0"),
        ("run --gpus 0,1 true", "--on 0,1"),
        ("run --gpus 1, true", "--on 1"),
        ("run --gpu 2 true", "--on 2"),
        ("run --gpu=2 true", "--gpus 2"),
        ("run --gpus two true", "a count"),
        ("run --on all true", "--gpus all"),
        ("run --on 3-1 true", "--on 1-3"),
        ("run --on 0-9999 true", "more than 1024"),
        ("run --on 2,2 true", "twice"),
        ("run --on 2 --gpus 2 true", "more than the 1 GPU"),
        ("run --memory 10 true", "10GiB"),
        ("run --wait-for 10 true", "10s, 10m or 10h"),
        ("run --force true", "--on 2 --force"),
        ("run --on 2 --force --wait true", "only one"),
        ("run --cpu --on 2 true", "cannot go with --on"),
        ("run --json true", "--dry-run"),
        ("run --run-id ../x true", "cannot name a folder"),
        ("run --isolate true", "gpupin launch --isolate"),
        ("run --wait 2h true", "--wait-for 2h"),
        ("run --on 2 5 true", "--on 2,5"),
        ("--gpus 2 bash x.sh", "gpupin run"),
        ("launch python -m torch.distributed.run x.py -c a.yaml", "-- python -m torch.distributed.run"),
        ("run", "no command"),
        ("run -m", "name of a module"),
        ("launch --nproc 2 true", "--gpus 2"),
        ("launch --cpu --nproc 0 true", "from 1 to"),
        ("launch --nproc_per_node=4 true", "--gpus 4"),
        ("launch --gpus 2 torchrun x.py", "gpupin run"),
        ("launch --gpus 2 python -u -m torch.distributed.run x.py", "gpupin run"),
        ("launch --gpus 2 accelerate launch x.py", "gpupin run"),
        ("train.py", "gpupin run"),
    ],
)
def test_bad_usage_names_what_was_meant(host, words, advice):
    assert advice in host.refusal(*words.split(), status=2)


@pytest.mark.parametrize(
    "on", ["5,6", "5, 6", "[5,6]", "5 6", "(5, 6)", "5-6", "'5','6'", [5, 6], range(5, 7)]
)
def test_forms_of_on(on):
    assert make_request(on=on).on == ("5", "6")


def test_on_split_by_the_shell(host):
    assert host.mask("--on", "2,", "5,", "6", "--quiet") == "2,5,6"


@pytest.mark.parametrize("uuid", ["gpu-0fd630f1", "GPU-0FD630F1", "0fd630f1-f29d-0da9-953f-48f1a09f76b5"])
def test_forms_of_a_uuid(host, uuid):
    assert host.mask("--on", uuid) == "6"


@pytest.mark.parametrize("size", ["10G", "10gb", "10GiB", "10 GB", "10Gi", "10240M", "10240mib", "10.0g"])
def test_forms_of_a_size(size):
    assert parse_size(size) == 10 * GIB


@pytest.mark.parametrize("duration", ["90m", "1.5h", "1h30m", "1h 30min", "5400s", "1:30:00", "90 minutes"])
def test_forms_of_a_duration(duration):
    assert parse_duration(duration) == 5400


def test_version_and_help(host):
    assert host.gpupin("--version").stdout == f"gpupin {gpupin.__version__}\n"
    for words in ([], ["list"], ["run"], ["launch"]):
        assert "examples:\n  gpupin" in host.gpupin(*words, "--help").stdout


def test_an_error_survives_pickling_and_stays_text():
    error = pickle.loads(pickle.dumps(gpupin.GpupinError("it broke", ["seen \x1b[2J"], ["mend it"], 2)))
    assert str(error) == "it broke\n  seen \\x1b[2J\n  try: mend it"
    assert error.status == 2
