"""The `polyad` command-line interface, built on Typer."""
