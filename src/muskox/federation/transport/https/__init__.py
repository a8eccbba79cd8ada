"""The link of the four commands: sites poll the coordinator's one port."""
