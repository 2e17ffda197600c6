"""What `gpupin check` prints, for people and for programs."""

import json
import re

import pytest
from support import ROOT

MASKS = "CUDA_VISIBLE_DEVICES=0 python train.py\n" * 30
RANKS = "rank = dist.get_rank()\n" + "x.to(rank)\n" * 9


def headings(report):
    return re.findall(r"^\S+:\d+:\d+: (\S+)", report, re.MULTILINE)


def test_guard_bugs_come_first_and_the_rest_is_folded(host):
    host.script(MASKS, "a.sh")
    host.script(RANKS, "b.py")
    host.script('void f(at::Tensor x) { k<<<1, 1>>>(x); }\nM(m) { m.def("f", f); }', "z.cu")
    report = host.gpupin("check", status=1).stdout
    assert headings(report) == ["missing-device-guard", *["mask-overwritten"] * 5, "global-rank-as-device"]
    assert "mask-overwritten: 25 more, of 30, in a.sh" in report
    assert "9 findings, in b.py, come from b.py:1\n  | rank = dist.get_rank()" in report
    assert report.splitlines()[-1].startswith("40 findings in 3 files")
    assert len(headings(host.gpupin("check", "--output-format", "full", status=1).stdout)) == 40
    findings = json.loads(host.gpupin("check", "--json", status=1).stdout)["findings"]
    assert len(findings) == 40
    assert findings[30]["origin"] == {"file": "b.py", "line": 1, "cell": None}


def test_a_comment_on_the_origin_silences_all_that_comes_from_it(checked):
    assert checked({"a.py": RANKS.replace("()", "()  # gpupin: ignore")}).problems == []


def test_github_s_commands_keep_a_file_s_name_as_text(host):
    host.script("\nx.cuda(0)\n?", "a,b:100%\n::stop.py")
    error, warning = host.gpupin("check", "--output-format", "github", status=1).stdout.splitlines()
    place = "file=a%2Cb%3A100%25%0A%3A%3Astop.py,line=2,col=8"
    assert error.startswith(f"::error title=gpupin (hard-coded-device),{place}::this is cuda:0")
    assert warning.startswith("::warning title=gpupin (not checked),")


def test_sarif(host):
    host.script(json.dumps({"cells": [{"cell_type": "code", "source": "\nx.cuda(0)"}]}), "my notes.ipynb")
    sample = ROOT / "examples" / "unguarded.cu"
    words = ["check", "--output-format", "sarif", sample, "my notes.ipynb", "machine.txt"]
    (run,) = json.loads(host.gpupin(*words, status=1).stdout)["runs"]
    places = [result["locations"][0]["physicalLocation"] for result in run["results"]]
    assert places[0] == {
        "artifactLocation": {"uri": sample.as_uri()},
        "region": {"startLine": 15, "startColumn": 6},
    }
    assert places[-1]["artifactLocation"]["uri"] == "my%20notes.ipynb"
    assert run["results"][-1]["message"]["text"].startswith("line 2 of cell 1: ")
    assert {result["ruleId"] for result in run["results"]} <= {
        r["id"] for r in run["tool"]["driver"]["rules"]
    }
    assert len(run["invocations"][0]["toolExecutionNotifications"]) == 1


@pytest.mark.slow
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_submodule_that_is_not_checked_out_is_listed(host, line_end):
    names = ("third party/empty", "absent", "present", "excluded")
    listing = "".join(f'[submodule "{name}"]\n\tpath = {name}\n\turl = ../x\n' for name in names)
    (host.folder / ".gitmodules").write_bytes(listing.replace("\n", line_end).encode())
    (host.folder / names[0]).mkdir(parents=True)
    (host.folder / "present").mkdir()
    host.script("", "present/a.py")

    def unchecked(*words):
        report = json.loads(host.gpupin("check", "--json", *words, status=None).stdout)
        return [entry["file"] for entry in report["unchecked"]]

    assert unchecked("--exclude", "excluded") == ["absent", names[0]]
    assert unchecked("third party") == unchecked(names[0]) == [names[0]]
    assert unchecked("present") == []
