"""Commands that hand the work to a container, to sudo or to tmux."""
