"""Run the command line as `python -m polyad`."""

from polyad.cli.main import main

main()
