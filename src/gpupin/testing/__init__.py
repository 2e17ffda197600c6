"""Test GPU code without GPUs: `kernel`, and the pytest plugin behind `@pytest.mark.gpus`."""

from gpupin.base.requirements import check_library

check_library("testing")

from gpupin.testing.kernels import kernel  # noqa: E402

__all__ = ["kernel"]
