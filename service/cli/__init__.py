"""The `bptt` command."""
