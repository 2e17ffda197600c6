"""Ranks whose weights part, or which all compute the same thing, in scripts that know nothing of gpupin."""

import pytest
from support import ROOT

SCRIPT = str(ROOT / "tests" / "scripts" / "drifting.py")
CPU_RANKS = ["launch", "--cpu", "--nproc", "2"]
SIMULATED = ["launch", "--simulate", "2", "--gpus", "2", "--strict"]


def warnings(result):
    return result.stderr.split("gpupin: warning: ")[1:]


def assert_warned(result, *expected):
    """Each of `expected` is the pieces of one warning."""
    found = warnings(result)
    assert len(found) == len(expected), result.stderr
    for warning, pieces in zip(found, expected, strict=True):
        assert [piece for piece in pieces if piece not in warning] == [], warning


@pytest.mark.slow
def test_each_way_to_drift_is_told_with_its_parameter_and_cause(host):
    ways = ["around_ddp", "no_averaging", "one_rank_resumes", "no_broadcast", "same_data"]
    assert_warned(
        host.gpupin(*SIMULATED, SCRIPT, *ways),
        ("Around.0.weight differs between ranks 0 and 1 after step 1", "through `.module`"),
        ("Alone.0.weight", "nothing averages its gradient", "gpupin.parallel(model)"),
        ("Resumed.0.weight", "a checkpoint was loaded on only some ranks"),
        ("Unequal.0.weight", "started from different weights"),
        ("ranks 0 and 1 compute the same thing", "Same.0.weight", "DistributedSampler"),
    )


@pytest.mark.slow
def test_weights_that_are_updated_by_hand_or_left_out_of_ddp_are_watched_too(host):
    assert_warned(
        host.gpupin(*CPU_RANKS, SCRIPT, "by_hand_around_ddp", "head_outside_ddp"),
        ("ByHand.", "through `.module`"),
        ("Head.0.weight", "nothing averages its gradient"),
    )


def test_training_with_no_group_and_no_optimizer_is_told_and_goes_on(host):
    result = host.gpupin(*CPU_RANKS, SCRIPT, "saliency_with_no_group", "by_hand_with_no_group")
    assert_warned(
        result, ("no process group, so there are 2 separate copies", "drifting.py:", "--independent")
    )


@pytest.mark.slow
def test_ranks_that_are_meant_to_differ_or_do_not_get_no_word(host):
    ways = [
        *("saliency_with_no_group", "fsdp2", "fsdp1", "zero", "local_sgd", "pipeline", "averaging_by_hand"),
        *("tensor_parallel", "tensor_parallel_by_hand", "tensor_parallel_with_functional_collectives"),
        *(
            "ddp_with_accumulation",
            "ddp_with_a_rank_of_its_own",
            "ddp_with_the_loss_reduced_first",
            "compiled",
        ),
    ]
    # The last one shows that the check was awake all along.
    assert_warned(host.gpupin(*CPU_RANKS, SCRIPT, *ways, "around_ddp"), ("Around.0.weight",))


@pytest.mark.slow
def test_independent_ranks_are_not_checked_and_the_check_adds_no_collective_or_ordinary_read(host):
    unchecked = host.gpupin(*CPU_RANKS, "--independent", SCRIPT, "counted", "no_averaging", "same_data")
    assert warnings(unchecked) == []
    collectives = unchecked.stdout.split()[-1]
    assert unchecked.stdout == f"[] {collectives}\n" * 2
    assert host.gpupin(*CPU_RANKS, SCRIPT, "counted").stdout == f"[0, 2, 3, 6, 12, 24] {collectives}\n" * 2


@pytest.mark.slow
def test_transformers_trainer_gets_no_word(host):
    script = host.script("""
        import torch, transformers as tf
        tf.set_seed(0)
        model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2))
        rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (256, 8))]
        options = tf.TrainingArguments("out", max_steps=14, gradient_accumulation_steps=2, save_strategy="no")
        tf.Trainer(model, options, train_dataset=rows).train()
    """)
    assert warnings(host.gpupin(*SIMULATED, script)) == []
