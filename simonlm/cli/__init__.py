"""The `simonlm` command."""
