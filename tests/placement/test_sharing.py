"""Turns between users, /etc/gpupin.toml, joining one's own shell, and how holders are named."""

import subprocess

import pytest
from services import needs
from support import GPUPIN, UNTIL_GO, eventually, idle_gpus

from gpupin.command.launcher.command import program_name
from gpupin.gpus.claims.claim import Claim
from gpupin.gpus.placement.turns import in_turn, served_on_arrival

ADA, BOB = 60001, 60002


@pytest.fixture
def user(host):
    """Runs the installed command as another user, who may read everything, as the checkout may be root's."""
    needs("setpriv", root=True)
    host.folder.chmod(0o1777)

    def gpupin(uid, *words, **options):
        rights = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *rights]
        return host.call(*become, GPUPIN, *words, XDG_STATE_HOME=str(host.folder / str(uid)), **options)

    return gpupin


@pytest.mark.slow
def test_a_sweep_cannot_starve_another_user_and_each_has_own_jobs(host, user):
    (order := host.has("gpu\n").folder / "order").touch()
    order.chmod(0o666)
    user(ADA, "run", "-d", "--each=n=1-4", "sh", "-c", f"echo a{{n}} >> order; {UNTIL_GO[2]}")
    eventually(order.read_text)
    user(ADA, "run", "-d", "sh", "-c", "echo a5 >> order")
    for n in (1, 2):
        assert user(BOB, "run", "-d", "sh", "-c", f"echo b{n} >> order; sleep 0.3").stdout == f"{n}\n"
    assert "no job 3" in user(BOB, "stop", "3", status=125).stderr
    (host.folder / "go").touch()
    user(ADA, "wait", "1-5")
    user(BOB, "wait", "1-2")
    ran = order.read_text().split()
    assert ran[:2] == ["a1", "b1"] and ran.index("b2") < ran.index("a4")
    assert [name for name in ran if name[0] == "a"] == ["a1", "a2", "a3", "a4", "a5"]


@pytest.mark.slow
def test_per_user_leaves_cards_to_others(host, user):
    host.has(idle_gpus(4)).script("per_user = 2", "gpupin.toml")
    assert "allows each user 2 GPUs" in host.refusal("run", "--gpus=3", "true")
    host.detach("--each=n=1-4", *UNTIL_GO, "{n}")
    eventually(lambda: "allows each user" in host.log(3))
    assert host.states() == ["running", "running", "waiting", "waiting"]
    assert user(BOB, "run", "--gpus=2", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "2,3\n"
    (host.folder / "go").touch()
    host.gpupin("wait", "1-4")


def ticket(name, uid, since, **fields):
    return Claim(name, ("a", "b", "c"), waiting=True, count=1, uid=uid, since=since, **fields)


def test_the_user_who_holds_fewest_is_next():
    holders = [Claim("held", ("a", "b"), uid=ADA)]
    waiters = [ticket("a1", ADA, 1), ticket("a2", ADA, 2), *(ticket(f"b{n}", BOB, 2 + n) for n in (1, 2, 3))]
    assert [waiter.id for waiter in in_turn(waiters, holders)] == ["b1", "b2", "a1", "b3", "a2"]


def test_a_newcomer_passes_a_user_who_is_being_served_but_not_one_who_waits_with_nothing():
    sweep, run = ticket("sweep", ADA, 1, served=5), Claim("run", ("a",), uid=ADA, served=5)
    for before, order in ([sweep, run], ["new", "sweep"]), ([sweep], ["sweep", "new"]):
        waiters = [sweep, ticket("new", BOB, 9, served=served_on_arrival(BOB, before))]
        assert [waiter.id for waiter in in_turn(waiters, waiters)] == order


@pytest.mark.slow
@pytest.mark.parametrize("text", [b"spare = [0]", b'\xef\xbb\xbfspare = "0"\r\n', b"spare = 0"])
def test_a_spare_gpu_is_taken_only_by_name(host, text):
    (host.has(idle_gpus(2)).folder / "gpupin.toml").write_bytes(text)
    assert [host.mask(), host.mask("--gpus=all"), host.mask("--on=0")] == ["1", "1", "0"]
    assert "keeps it spare" in host.refusal("run", "--gpus=2", "true")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "named"),
    [
        (b"per_user = 1\nspare = [0]\nlimit: 4", "gpupin.toml:3: ignoring `limit: 4`, which is not TOML"),
        (b"spare = [\nper_user = 1\nspare = 0", "gpupin.toml:1: ignoring `spare = [`"),
        (b"[limits]\nper_user = 1\nspare = [\n  0,  # Ren\xe9's [desktop]\n]", "ignoring `[limits]`"),
        (b"per_user = 1\nspare = [0, 'first']", "ignoring 'first' in spare"),
        (b'per_user\xc2\xa0= "1"\nspare = [0, 9]', "keeps GPU 9 spare, but there is no such GPU"),
        (b"per_user = 1\nper_user = 2\nspare = [0]", "set twice, and 1 holds"),
        (b"per_user = 0\nper_user = 1\nspare = [0]", "ignoring `per_user = 0`"),
    ],
)
def test_a_mistake_in_the_agreements_is_named_and_lifts_no_other(host, text, named):
    (host.has(idle_gpus(3)).folder / "gpupin.toml").write_bytes(text)
    result = host.gpupin("run", "printenv", "CUDA_VISIBLE_DEVICES")
    assert result.stdout == "1\n"
    assert named in result.stderr and result.stderr.count("warning") == 1
    assert "allows each user 1 GPU" in host.refusal("run", "--gpus=2", "true")


def test_a_config_that_does_not_exist_is_named_and_the_machines_own_holds(host):
    assert "cannot read typo.toml" in host.gpupin("run", "true", GPUPIN_CONFIG="typo.toml").stderr
    script = f"""
        from gpupin.gpus.placement import agreements
        agreements._DEFAULT_PATH = {host.script("per_user = 3", "etc.toml")!r}
        print(agreements.find_agreements({{"GPUPIN_CONFIG": "typo.toml"}}).per_user)
    """
    assert host.python(script).stdout == "3\n"


def test_a_user_joins_the_card_of_their_own_shell_by_naming_it(host, user):
    shell = host.has(idle_gpus(2)).start("run", "bash", "--norc", stdin=subprocess.PIPE).expect("cuda:0")
    host.hold().expect("holding")
    assert host.mask("--on=0") == "0"
    host.refusal("run", "true")
    host.refusal("run", "--on=1", "true")  # a script is no shell
    assert "bash" in user(BOB, "run", "--on=0", "true", status=125).stderr
    host.hold("--on=0").expect("holding")
    shell.communicate()
    (claim,) = host.gpus()[0]["claims"]  # the job that joined keeps the card
    assert claim["age_seconds"] >= 0 and "s\n" in host.gpupin("list").stdout


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("bash -l", "bash"),
        ("bash -lc secret", "bash"),
        ("uv run train.py --key secret", "train.py"),
        ("uv run --with secret python -X dev a/train.py", "train.py"),
        ("conda run -n secret python3.11 -u -m vllm.serve secret.py", "vllm.serve"),
        ("env KEY=secret timeout 8h ./render x.py", "render"),
        ("torchrun --nproc-per-node 2 train.py", "train.py"),
        ("python -c secret", "python"),
        ("poetry run jupyter lab", "jupyter"),
    ],
)
def test_a_holder_has_a_useful_name_and_no_arguments(command, name):
    assert program_name(command.split()) == name
