"""The known causes, by subject. `model` explains an entry, and `scripts/make-page` writes their page."""

from gpupin.command.explain.causes import devices, installation, memory, ranks

CAUSES = {cause.id: cause for part in (memory, devices, installation, ranks) for cause in part.ENTRIES}
