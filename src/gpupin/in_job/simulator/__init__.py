"""Run CUDA code on the CPU. Tensors are real CPU tensors, and a tag on each storage says which GPU it is "on".

Python code sees CUDA tensors, while torch's C++ sees only CPU tensors. These layers keep the two views apart:

- tags.py stores each tensor's place (a GPU ordinal or the CPU). Read it first.
- functions.py, a TorchFunctionMode, turns `device="cuda:1"` into the CPU before C++ sees it, and records the
  device that was asked for. moves.py implements `to`, `cuda` and the like for that mode.
- dispatch.py, a TorchDispatchMode, checks the devices of each operator's arguments and tags the results.
- driver.py and bindings.py stand in for the CUDA driver and for the C functions beneath torch.cuda.
- process_groups.py puts gloo beneath each "nccl" group. nccl.py and communicators.py add NCCL's rules to it.

A CUDA device must never reach a C++ kernel, and every thread must have both modes on. An error that CUDA
would raise keeps torch's type and wording. What has no simulation raises "cannot be simulated".

`install.install()` patches torch for the rest of the process. The modules here use torch's private
interfaces, and compat.py holds what differs between torch releases.
"""
