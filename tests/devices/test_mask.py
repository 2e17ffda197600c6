import os
from unittest import mock

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpupin.base.mask import misspelt_variables, read_mask

UUIDS = [
    f"GPU-{start}-0000-4000-8000-000000000000" for start in ("ab000000", "ac000000", "12000000", "f0000000")
]

entries = st.one_of(
    st.integers(-2, 5).map(str),
    st.text('0123 +-gpu[]"', max_size=4),
    st.builds(lambda uuid, cut: uuid[:cut], st.sampled_from(UUIDS), st.integers(3, 40)),
    st.sampled_from(["all", "NoDevFiles", "0-3", " GPU-12", "gpu-12", "GPU-AB", "GPU-99", "12000000-0000"]),
)
numbers_only = st.lists(st.integers(0, 4).map(str), max_size=5)
uuids_only = st.lists(st.sampled_from([*UUIDS, "GPU-a", "GPU-ab", "GPU-1", "GPU-f"]), max_size=4)


@pytest.mark.slow
@settings(max_examples=1500)
@given(st.one_of(st.lists(entries, max_size=5), numbers_only, uuids_only).map(",".join))
def test_masks_are_read_as_torch_reads_them(mask):
    import torch

    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=mask),
        mock.patch.object(torch.cuda, "_raw_device_count_nvml", lambda: len(UUIDS)),
        mock.patch.object(torch.cuda, "_raw_device_uuid_nvml", lambda: UUIDS),
    ):
        try:
            theirs = [torch.cuda._get_nvml_device_index(n) for n in range(torch.cuda._device_count_nvml())]
        except ValueError:  # torch crashes on a sign without digits
            assume(False)
    assert list(read_mask(mask, UUIDS).positions) == theirs


@pytest.mark.parametrize("mask", ["0", "2,1", "0, 1", "0,1,", "", "-1", "NoDevFiles", "0,-1", "GPU-ab,GPU-1"])
def test_a_mask_that_means_what_it_says_is_no_surprise(mask):
    assert read_mask(mask, UUIDS).surprise is None


@pytest.mark.parametrize(
    ("mask", "positions", "surprise"),
    [
        ("0-3", (0,), "reads '0-3' as just 0"),
        ("0 1", (0,), "as just 0"),
        ("all", (), "stops reading at 'all'"),
        ("[0,1]", (), "stops reading at '[0'"),
        ("+", (), "stops reading"),
        ("0,0", (), "repeated"),
        ("0,9,1", (0,), "no GPU 9"),
        ("0,,1", (0,), "stops reading at ''"),
        ("0,-1,1", (0,), "stops reading at '-1'"),
        ("GPU-a", (), "fits several"),
        ("GPU-AB", (), "fits no GPU"),
        ("GPU-ab,2", (0,), "stops reading at '2'"),
        ("9" * 5000, (), "there is no GPU"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_mask_that_cuda_cuts_or_voids_is_a_surprise(mask, positions, surprise):
    reading = read_mask(mask, UUIDS)
    assert reading.positions == positions
    assert surprise in reading.surprise


@pytest.mark.parametrize(
    "name",
    ["CUDA_AVAILABLE_DEVICES", "CUDA_VISIBLE_DEVICE", "CUDA_VISABLE_DEVICES", "cuda_visible_devices",
     "CUDA_VISIBLE_DEIVCES", "CUAD_VISIBLE_DEVICES", "CUDA_VISIBLE_GPUS", "CUDA_DEVICES_ORDER"],
)  # fmt: skip
def test_misspelt_variables_are_noticed(name):
    (notice,) = misspelt_variables({name: "1"})
    assert notice.startswith(f"{name} is set, but CUDA ignores it")


def test_real_variables_are_not_taken_for_misspellings():
    real = "NVIDIA HIP ROCR CUDA XPU TPU MLU".split()  # noqa: SIM905
    env = {f"{vendor}_VISIBLE_DEVICES": "0" for vendor in real}
    env |= dict.fromkeys(
        ["CUDA_DEVICE_ORDER", "GPU_DEVICE_ORDINAL", "CUDA_HOME", "CUDA_VISIBLE_DEVICES_ORIG"], ""
    )
    assert misspelt_variables(env) == []
