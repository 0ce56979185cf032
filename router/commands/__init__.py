"""A module for each command, with its `Options` and `run`. Slow imports wait until `run`, so that --help is quick."""
