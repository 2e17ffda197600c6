"""Tell a wrapper's prefix in load_state_dict's error from a checkpoint that really is another model's.

Keys with `module.` in them show in both cases, if the model is wrapped. All text here is squeezed.
"""

import re

from gpupin.command.explain.scanning import Hit

_FIRST_KEY = re.compile(r"""[^"]*?(?:"|keyerror:'(?!unexpected))([\w.]*)""")
_ONLY_MISSING = re.compile(r'missingkey\(s\)instate_dict:("[^"]*",)*"[^"]*"\.(?!.*unexpectedkey)')


def keys_differ_by_a_prefix(hits: list[Hit]) -> bool:
    missing = unexpected = None
    for hit in hits:
        key = match[1] if (match := _FIRST_KEY.match(hit.sequel)) else ""
        bare = re.sub(r"\b(module|_orig_mod)\.", "", key, count=1)
        if key.startswith("module.module.") or f'"{bare}"' in hit.frames + hit.sequel:
            return True  # the other list has the same key without the prefix
        if not key.startswith(("module.", "_orig_mod.")):
            continue
        if hit.sequel.startswith("missing"):
            missing = hit
        else:
            unexpected = hit
    # The lists can be too long to compare, or cut off. Then the prefix must be on one side only.
    if missing:
        return not unexpected and not _ONLY_MISSING.match(missing.sequel)
    return unexpected is not None and not re.search(r"state_dictfor\w*dataparallel", unexpected.frames)
