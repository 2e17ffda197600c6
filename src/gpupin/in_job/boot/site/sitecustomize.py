"""Starts gpupin's hooks. The launcher puts this folder, which holds nothing else, first on PYTHONPATH.

Any Python may run this file, so its syntax must stay valid on Python 2.7.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_package = os.path.normpath(os.path.join(_here, "../../.."))
sys.path[:] = [entry for entry in sys.path if entry != _here]

try:
    # This file hides any other sitecustomize. That one runs first, since it may be what makes torch importable.
    _this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError:
        if getattr(sys.exc_info()[1], "name", "sitecustomize") != "sitecustomize":
            raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
    if sys.hexversion < 0x03070000:  # versions.HOOKS, which is too slow to import in every job
        _scope = {"__name__": "gpupin_old_python"}
        for _name in ("base/versions.py", "in_job/boot/old_python.py"):
            with open(os.path.join(_package, _name)) as _file:
                exec(compile(_file.read(), _file.name, "exec"), _scope)
    else:
        if "gpupin" not in sys.modules:
            # gpupin is loaded by its path, so it need not be installed here, and the whole job uses one release.
            from _frozen_importlib import module_from_spec
            from _frozen_importlib_external import spec_from_file_location

            _spec = spec_from_file_location("gpupin", os.path.join(_package, "__init__.py"))
            sys.modules["gpupin"] = module_from_spec(_spec)
            _spec.loader.exec_module(sys.modules["gpupin"])
        from gpupin.in_job.boot.startup import activate

        activate()
