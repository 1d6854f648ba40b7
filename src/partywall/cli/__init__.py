"""The `partywall` command. Each module imports what it needs late, so that `--help` is quick."""
