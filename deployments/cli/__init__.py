"""The `easel` command. main.py declares its subcommands."""

from deployments.cli.main import app

__all__ = ["app"]
