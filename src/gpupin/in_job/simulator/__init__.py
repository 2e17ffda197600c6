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

Rarer differences from CUDA, beyond those in the manual:

- Sizes are rounded to 512 bytes. In `memory_stats()` the peak of all allocated bytes is exact, and others may be too
  low.
- int64 matrices multiply, `torch.fft` takes no half precision, CPU autocast affects simulated tensors, and an LSTM
  stays float32. `torch.empty` holds whatever the host's memory held.
- These run, though CUDA refuses them: operators with no deterministic form under `use_deterministic_algorithms`, an
  LSTM's backward in eval mode or twice, quantized modules, `lstsq`'s other drivers, `torch.histogram`, `apply_`,
  attention that the kernel chosen with `sdpa_kernel` does not support, and a collective of a transposed tensor.
- `torch.FloatTensor` sees CPU tensors. A tensor that TorchScript makes with `device=x.device` moves to the GPU of
  those that it is combined with, and is a CPU tensor if it is returned unused.
- Device checks are general rules with lists of exceptions, so a rare operator may be stricter or laxer than CUDA.
  What a backward hook of a module or a node returns is not checked, nor `Generator.set_state` for the CPU.
- Making a group waits for all of its ranks. Timeouts come in gloo's words, and the order of `send` and `recv` is not
  checked.
- Some collectives are built from others, and finish before they return even with `async_op=True`: `all_to_all` of
  lists, `PREMUL_SUM` and averages of integers; before torch 2.9, `reduce_scatter` of lists or with any reduction but
  a sum; before 2.8, every `ReduceOp.AVG`. As functional collectives, the reductions that those releases lack are
  refused.
"""
