"""The agent, which is one `run` command: it owns its ranks' processes."""
