"""One module for each subcommand. Each is cheap to import, so that `--help` is quick."""
