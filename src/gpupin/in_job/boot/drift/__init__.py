"""The hook that lets the keeper see whether the ranks' weights part."""
