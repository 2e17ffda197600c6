"""How `--each` reads its values, and that each reaches the program as the same text."""

import os
import re
import shlex
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from services import expanded
from support import AWKWARD

from gpupin.base.errors import GpupinError
from gpupin.command.sweeps import filling

FORMS = {
    "0.1, 0.03": ["0.1", "0.03"],
    "8-10,42": ["8", "9", "10", "42"],
    "08-10": ["08", "09", "10"],
    "1..3,7\N{EN DASH}8": ["1", "2", "3", "7", "8"],
    "1e-3,-1,resnet-50,2026-12-25": ["1e-3", "-1", "resnet-50", "2026-12-25"],
    "2024-01,2024-12": ["2024-01", "2024-12"],
    '[1,2], [3],{"a": "}"}': ["[1,2]", "[3]", '{"a": "}"}'],
    '''"a, b",'1-3', "say \\"so\\"",""''': ["a, b", "1-3", 'say "so"', ""],
    r"a\,b,128\-256,Smith\, J/x.csv,C:\new": ["a,b", "128-256", "Smith, J/x.csv", r"C:\new"],
    'it\'s,Bob\'s,5" disk,3" disk,title="a,b"': ["it's", "Bob's", '5" disk', '3" disk', 'title="a,b"'],
    "\N{ZERO WIDTH NO-BREAK SPACE}a.yaml\r\nb, c.yaml\r\n\r\n1-3\r\n": ["a.yaml", "b, c.yaml", "1-3"],
    "a\rb": ["a", "b"],
    "adam,\n  sgd": ["adam", "sgd"],
    "~/a,~/b,'~/c',~key": ["/home/me/a", "/home/me/b", "~/c", "~key"],
    "0:100,100:200,12:00:00,layer.*": ["0:100", "100:200", "12:00:00", "layer.*"],
}


@pytest.mark.parametrize("text", FORMS)
def test_forms_of_values(host, text):
    words = ["submit", "k8s", "--print", "--image=a", f"--each=x={text}", "echo", "{x}"]
    jobs = yaml.safe_load_all(host.gpupin(*words, HOME="/home/me").stdout)
    assert [job["spec"]["template"]["spec"]["containers"][0]["args"][-1] for job in jobs] == FORMS[text]


@pytest.mark.parametrize(
    ("text", "cause", "as_text"),
    [
        ("128-256,256-512", "overlap", ["128-256", "256-512"]),
        ("256-128", "runs backwards", ["256-128"]),
        ("Smith, J/x.csv", "one value or two", ["Smith, J/x.csv"]),
        ("0:10:2", "looks like a range", ["0:10:2"]),
        ("{1..5}", "looks like a range", ["{1..5}"]),
        ("0.1-0.5", "looks like a range", ["0.1-0.5"]),
        ("in/*.txt", "the files that fit it", ["in/*.txt"]),
        ('"a', "quote is left open", ['"a']),
        (":(", "bracket is left open", [":("]),
    ],
)
def test_an_ambiguous_form_is_refused_and_the_advice_works(host, text, cause, as_text):
    stderr = host.refusal("run", "--cpu", f"--each=x={text}", "echo", "{x}", status=2)
    assert cause in stderr
    advised = shlex.split(re.search(r"try: --each (.*), for th\w+ texts?$", stderr, re.MULTILINE)[1])
    assert [run["x"] for run in filling.combinations(advised)] == as_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lr=1,2 echo {lr} {LR}", "the command has {LR}"),
        ("lr=1,2 echo {lr:.2f}", "has {lr:.2f} and no {lr}"),
        ("lr=1,2 sh -c echo${lr}", "has ${lr} and no {lr}"),
        ("lr=1 lr=2 echo {lr}", "as it does with braces"),
        ("a=1,11 --each b=2,12 --run-id L{a}{b} echo {a} {b}", "the same id, L112"),
    ],
)
def test_a_command_that_would_not_get_its_values_is_refused(host, words, cause):
    assert cause in host.refusal("submit", "slurm", "--print", "--each", *words.split(), status=2)


def test_only_placeholders_are_filled_and_only_once():
    filled = filling.fill("{a} {{a}} {{A}} ${a} {b} {c} {rank}", {"a": "{b}", "b": "2"})
    assert filled == "{b} {a} {A} ${a} 2 {c} {rank}"


def test_plain_values_leave_a_script_as_it_reads():
    command = ["bash", "-c", "python t.py --lr {lr} --epochs $(({n} * 2))"]
    assert (
        filling.fill_command(command, {"lr": "1e-3", "n": "4"})[2]
        == "python t.py --lr 1e-3 --epochs $((4 * 2))"
    )


@pytest.mark.parametrize(
    "command",
    [
        ["bash", "-c", "echo $(( {f} + 1 ))"],
        ["bash", "-c", "(( {f} ))"],
        ["sh", "-c", "cd x && nice bash -c 'echo {f}'"],
        ["sh", "-c", "python - <<'END'\nprint('{f}')\nEND"],
        ["sh", "-c", "echo \\{f}"],
        ["fish", "-c", "echo {f}"],
    ],
)
def test_a_place_where_a_value_could_be_code_takes_only_plain_ones(command):
    assert filling.fill_command(command, {"f": "12"})[2] == command[2].replace("{f}", "12")
    with pytest.raises(GpupinError, match="could read the value"):
        filling.fill_command(command, {"f": "a[$(touch ran)]"})


# It writes the value once for each way of quoting it, with a zero byte after each.
SCRIPT = """x=; cat > out/{run_id} <<END
{f}
END
printf '%s\\0' {f} "{f}" '{f}' $x{f} "${x:-{f}}" "$(printf %s. {f})" "é'{f}'" >> out/{run_id} # {f}
printf '%s\\0' {f}>>out/{run_id}"""
SYNTAX = [
    *"\"'`\\$(){}[]<>|&;#*?!~=,- \n\t",
    "$(touch ran)",
    "{rank}",
    "{{port}}",
    "${nproc}",
    "{f}",
    "END",
    "1",
]
TEXTS = st.lists(st.sampled_from(SYNTAX) | st.characters(min_codepoint=1, codec="utf-8"), max_size=8).map(
    "".join
)
# Slurm's own quoting is tested against a real one, in tests/cluster.
SRUN = '#!/bin/sh\nwhile [ "$1" != env ]; do shift; done\nexec "$@"\n'


def as_a_sweep(host, words, count):
    host.gpupin("run", *words)


def as_a_slurm_array(host, words, count):
    os.chmod(host.script(SRUN, "srun"), 0o755)
    (host.folder / "job.sbatch").write_text(host.gpupin("submit", "slurm", "--print", *words).stdout)
    for index in range(count):
        host.call("bash", "job.sbatch", SLURM_ARRAY_TASK_ID=str(index), PATH=f".:{host.env['PATH']}")


def as_kubernetes_jobs(host, words, count):
    for job in yaml.safe_load_all(host.gpupin("submit", "k8s", "--print", "--image=a", *words).stdout):
        (container,) = job["spec"]["template"]["spec"]["containers"]
        host.call(*container["command"], *map(expanded, container["args"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "shell"),
    [
        (as_a_sweep, "sh -c"),
        (as_a_sweep, "env A=1 bash -euo pipefail -c"),
        (as_a_slurm_array, "bash -euo pipefail -c"),
        (as_kubernetes_jobs, "sh -c"),
    ],
)
def test_any_text_comes_back_the_same(host, start, shell):
    (out := host.folder / "out").mkdir()

    def check(texts):
        quoted = ",".join('"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"' for text in texts)
        start(host, ["--run-id=r", f"--each=f={quoted}", *shell.split(), SCRIPT], len(texts))
        for index, text in enumerate(texts):
            expected = [f"{text}\n{text}", *[text] * 4, f"{text}.", f"é'{text}'", text, ""]
            assert (out / f"r-{index}").read_bytes().decode().split("\0") == expected
        assert not (host.folder / "ran").exists()

    check(
        [*AWKWARD, "a>b.csv", "{rank}", "1", "END"]
        if start is as_a_sweep
        else ["$(touch ran) 'a'\n\"{rank}\""]
    )
    settings(max_examples=4)(given(st.lists(TEXTS, min_size=4, max_size=4, unique=True))(check))()


def test_an_sbatch_script_imports_nothing_from_the_jobs_folder(host):
    for name in ("signal", "json", "runpy"):
        host.script("open('ran', 'w')", f"{name}.py")
    as_a_slurm_array(host, [sys.executable, "-I", "-c", "open('worked', 'w')"], 1)
    assert (host.folder / "worked").exists() and not (host.folder / "ran").exists()
