"""Helpers that run the command line in a subprocess or in the test process."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from polyad.cli.app import app


def run_cli_subprocess(*arguments):
    """Run `python -m polyad` with `arguments` and return the CompletedProcess."""
    command_line = [sys.executable, "-X", "utf8", "-m", "polyad", *map(str, arguments)]
    return subprocess.run(command_line, capture_output=True, encoding="utf-8", check=False)


def run_cli_json(*arguments):
    """Run the command with --json and return its parsed output. NaN and Infinity fail the test."""
    process = run_cli_subprocess(*arguments, "--json")
    assert process.returncode == 0
    assert process.stderr == ""
    return json.loads(process.stdout, parse_constant=pytest.fail)


def invoke_cli_unchecked(*arguments):
    """Run the command in this process and return its stdout, whatever the exit code."""
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


def invoke_cli(*arguments):
    """Run the command in this process and return stdout, parsed if --json is an argument."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout
