"""The hooks: what runs inside a job's Python, from its start. `startup.HOOKS` lists them.

That Python may be as old as `versions.HOOKS` says, and may lack gpupin's dependencies. So these files use only the
standard library. Each file that is imported before the script's first line delays it by about 0.2 ms, so whatever
can be loaded later is.
"""
