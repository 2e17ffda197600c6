"""An inherited mask is the outer limit, whatever its form and whatever order CUDA counts in."""

import pytest

RTX_4090 = "GPU-6b4cb242-4a23-d596-2217-beaddbc496cb"
V100_6 = "GPU-0fd630f1-f29d-0da9-953f-48f1a09f76b5"


@pytest.mark.slow
def test_the_choice_stays_inside_the_inherited_mask(host):
    assert host.mask(CUDA_VISIBLE_DEVICES="0,6,7") == "6"
    assert host.mask("--gpus", "all", CUDA_VISIBLE_DEVICES="6,5") == "5,6"
    assert "none is idle" in host.refusal("run", "true", CUDA_VISIBLE_DEVICES="0,1")


@pytest.mark.slow
def test_on_means_nvidia_smis_number_and_cuda_n_a_place_in_the_grant(host):
    assert host.mask("--on", "5", CUDA_VISIBLE_DEVICES="6,5") == "5"
    assert host.mask("--on", "cuda:0", CUDA_VISIBLE_DEVICES="6,5") == "6"
    refusal = host.refusal("run", "--on", "1", "true", CUDA_VISIBLE_DEVICES="6,5")
    assert "GPU 1 (Tesla V100-SXM2-32GB) is outside the grant" in refusal
    assert "--on cuda:1, for GPU 5" in refusal
    assert "no cuda:2" in host.refusal("run", "--on", "cuda:2", "true", CUDA_VISIBLE_DEVICES="6,5")


def test_an_inherited_uuid_mask_stays_uuids(host):
    assert host.mask(CUDA_VISIBLE_DEVICES=V100_6[:9]) == V100_6


@pytest.mark.parametrize("mask", ["", "-1", "all", "2,2", "9"])
def test_a_mask_that_hides_everything_is_never_widened(host, mask):
    assert "hides every GPU" in host.refusal("run", "true", CUDA_VISIBLE_DEVICES=mask)


def test_a_mask_that_cuda_cuts_short_is_reported(host):
    result = host.gpupin("run", "printenv", "CUDA_VISIBLE_DEVICES", CUDA_VISIBLE_DEVICES="5-7")
    assert result.stdout == "5\n"
    assert "CUDA reads '5-7' as just 5, so it shows only GPU 5" in result.stderr


def test_a_misspelt_variable_is_reported(host):
    assert "CUDA_AVAILABLE_DEVICES is set" in host.gpupin("run", "true", CUDA_AVAILABLE_DEVICES="1").stderr


def test_on_mixed_cards_the_driver_says_what_a_mask_means(host):
    host.has("mixed").with_cuda_driver()
    (rank,) = host.plan("run", "true", CUDA_VISIBLE_DEVICES="0")["ranks"]
    assert rank["gpus"][0]["uuid"] == RTX_4090
    assert (rank["env"]["CUDA_VISIBLE_DEVICES"], rank["env"]["CUDA_DEVICE_ORDER"]) == ("1", "PCI_BUS_ID")
    assert [gpu["cuda"] for gpu in host.gpus()] == [2, 0, 1]
    assert host.mask("--on", "cuda:0") == "1"


def test_on_mixed_cards_without_the_driver_a_mask_is_unknown(host):
    host.has("mixed")
    refusal = host.refusal("run", "true", CUDA_VISIBLE_DEVICES="0")
    assert "unknown which GPUs" in refusal
    assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in refusal
    assert [gpu["cuda"] for gpu in host.gpus()] == [None] * 3
    assert "unknown which GPU is cuda:0" in host.refusal("run", "--on", "cuda:0", "true")
    assert host.mask(CUDA_VISIBLE_DEVICES="1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == "1"
    assert host.mask("--on", "1", CUDA_VISIBLE_DEVICES="2,1,0") == "1"


def test_beside_a_lost_gpu_the_driver_says_what_a_mask_means(host):
    host.has("lost-gpu").with_cuda_driver()
    assert host.plan("run", "true", CUDA_VISIBLE_DEVICES="1")["ranks"][0]["gpus"][0]["index"] == 2


def test_masks_are_uuids_where_nvidia_smi_does_not_count_in_bus_order(host):
    host.has("gpu\npci 0000:09:00.0\ngpu\npci 0000:02:00.0\n")
    assert host.mask("--on", "1").startswith("GPU-")


def test_masks_are_uuids_under_mps(host):
    (host.folder / "control").touch()
    assert host.mask("--on", "6", CUDA_MPS_PIPE_DIRECTORY=str(host.folder)) == V100_6
