"""The HTTP gateway and the `bptt` command."""
