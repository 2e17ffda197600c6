"""`gpupin completion`"""

import argparse
from importlib import import_module

import shtab

from gpupin.command.cli.main import COMMANDS
from gpupin.command.cli.parser import HelpWanted, Parser

_EXAMPLES = """\
  gpupin completion bash > ~/.local/share/bash-completion/completions/gpupin
  gpupin completion zsh > ~/.zfunc/_gpupin          with ~/.zfunc in fpath
  gpupin completion fish > ~/.config/fish/completions/gpupin.fish"""
_FILES = ("COMMAND", "LOG", "PATH", "FILE", "SCRIPT")


def main(words: list[str]) -> int:
    parser = Parser(
        "completion", "Print the script with which a shell completes gpupin's commands.", _EXAMPLES
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="which shell")
    args = parser.parse_args(words)
    root = argparse.ArgumentParser(prog="gpupin")
    root.add_argument("--version", action="store_true", help="print the version")
    commands = root.add_subparsers()
    for name, purpose in COMMANDS.items():
        if name != "submit":
            commands.add_parser(name, help=purpose, parents=[_parser_of(name)], add_help=False)
            continue
        schedulers = commands.add_parser(name, help=purpose).add_subparsers()
        for scheduler in ("slurm", "k8s"):
            parents = [_parser_of(name, scheduler)]
            schedulers.add_parser(scheduler, help=f"queue it on {scheduler}", parents=parents, add_help=False)
    print(shtab.complete(root, args.shell))
    return 0


def _parser_of(command: str, *words: str) -> Parser:
    try:
        import_module(f"gpupin.command.cli.{command}").main([*words, "--help"])
    except HelpWanted as wanted:
        for action in wanted.parser._actions:
            if action.dest == "command":  # the help leaves it out, and so would shtab
                action.help, action.metavar, action.nargs = "the command", "COMMAND", "*"
            if action.metavar in (*_FILES, "DIR"):
                vars(action)["complete"] = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
        return wanted.parser
    raise AssertionError(f"gpupin {command} has no --help")
