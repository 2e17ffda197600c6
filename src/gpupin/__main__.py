import sys

from gpupin.base import versions

shortfall = versions.COMMAND.shortfall(sys.version_info[:2])
if shortfall:
    sys.exit(f"gpupin: {shortfall}. Install it apart from the project, with pipx or `uv tool`")

from gpupin.command.cli.main import main  # noqa: E402

sys.exit(main())
