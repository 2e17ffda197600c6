"""A job's owner can start its ranks again, and keeps the claim and the port meanwhile."""


def test_a_second_attempt_still_holds_the_claim_and_the_port(host):
    result = host.python("""
        import os
        from gpupin.command.launcher.owner.attempt import run_attempt
        from gpupin.command.launcher.keeper.keeper import Attempt
        from gpupin.command.launcher.owner.planning import planned
        from gpupin.gpus.placement.plan import JobSpec
        from gpupin.gpus.placement.request import Request

        script = "echo $(ls claims) $MASTER_PORT; [ -e failed ] || { touch failed; exit 3; }"
        with planned(JobSpec(("sh", "-c", script), "twice", as_ranks=True), Request(), os.environ) as (plan, _):
            outcomes = [run_attempt(Attempt(plan, os.environ)) for _ in range(2)]
        print([(outcome.status, outcome.rank) for outcome in outcomes], os.listdir("claims"))
    """)
    first, second, outcomes = result.stdout.splitlines()
    assert ".claim " in first and second == first
    assert outcomes == "[(3, 0), (0, None)] []"
