"""Unmodified scripts train through gpupin, to equal weights on both ranks."""

import pytest
from support import ROOT

CPU_RANKS = ["launch", "--cpu", "--nproc", "2"]


def script(name):
    return str(ROOT / "tests" / "scripts" / f"train_{name}.py")


def trained_on(host):
    """The ranks' devices, once their weights have proved equal and right."""
    import torch

    (first, here), (second, there) = (torch.load(host.folder / f"rank{rank}.pt") for rank in (0, 1))
    assert torch.equal(first, second)
    assert torch.allclose(first, torch.ones(1, 4), atol=0.05)
    return here, there


@pytest.mark.parametrize("name", ["ddp", "lightning", "accelerate"])
@pytest.mark.slow
def test_two_cpu_ranks(host, name):
    host.gpupin(*CPU_RANKS, script(name), "cpu")
    assert trained_on(host) == ("cpu", "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp", "lightning", "accelerate"])
def test_two_simulated_gpus(host, name):
    stderr = host.gpupin("launch", "--simulate", "8", "--on", "6,7", "--strict", script(name), "gpu").stderr
    assert trained_on(host) == ("cuda:0", "cuda:1")
    assert "rank 1 touched cuda:1 = GPU 7" in stderr
    assert "gpupin: warning" not in stderr


@pytest.mark.slow
def test_lightning_starts_its_own_workers_under_run(host):
    host.gpupin("run", "--simulate", "2", "--gpus", "2", script("lightning"), "gpu")
    assert trained_on(host) == ("cuda:0", "cuda:1")


@pytest.mark.gpus(2, mode="simulated")
@pytest.mark.slow
def test_transformers_generates_and_splits_a_model(tmp_path):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None)
    model, prompt = GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    expected = model.generate(prompt, max_new_tokens=4).tolist()
    model.save_pretrained(tmp_path)
    outer = dict.fromkeys(
        ["transformer.wte", "transformer.wpe", "transformer.h.0", "transformer.ln_f", "lm_head"], 0
    )
    split = GPT2LMHeadModel.from_pretrained(tmp_path, device_map={**outer, "transformer.h.1": 1})
    assert split.transformer.h[1].ln_1.weight.device == torch.device("cuda:1")
    assert split.generate(prompt.cuda(), max_new_tokens=4).tolist() == expected


@pytest.mark.slow
def test_torchrun_starts_its_own_workers_under_run(host):
    torchrun = ["torchrun", "--nproc-per-node={nproc}", "--master-port={port}"]
    host.gpupin("run", "--simulate", "2", "--gpus", "2", *torchrun, script("ddp"))
    assert trained_on(host) == ("cuda:0", "cuda:1")
