"""Loaders that name no card."""

import pytest


@pytest.mark.slow
def test_safetensors_lands_on_the_ranks_gpu_and_a_device_map_is_told(host):
    script = host.script("""
        import os, safetensors, torch, transformers as tf
        from safetensors.torch import load_file, save_file
        rank = os.environ["RANK"]
        save_file({"w": torch.ones(2)}, path := f"{rank}.safetensors")
        with safetensors.safe_open(path, "pt", "cuda") as file:
            assert isinstance(file, safetensors.safe_open)
            found = [file.get_tensor("w"), *(load_file(path, device=name)["w"] for name in ("cuda", "cuda:0", "cpu"))]
        print(rank, *(tensor.device for tensor in found))

        tf.GPT2Model(tf.GPT2Config(vocab_size=8, n_embd=8, n_layer=2, n_head=2)).save_pretrained(rank)
        tf.AutoModel.from_pretrained(rank, device_map={"": int(rank)})
        tf.AutoModel.from_pretrained(rank, device_map="auto")
    """)
    result = host.gpupin("launch", "--simulate", "2", "--gpus", "2", script)
    assert sorted(result.stdout.splitlines()) == ["0 cuda:0 cuda:0 cuda:0 cpu", "1 cuda:1 cuda:1 cuda:0 cpu"]
    (warning,) = result.stderr.split("gpupin: warning: ")[1:]
    assert "spreads each rank's model over the other ranks' GPUs" in warning
    assert 'script.py:13: tf.AutoModel.from_pretrained(rank, device_map="auto")' in warning
    assert 'device_map={"": int(os.environ["LOCAL_RANK"])}' in warning
