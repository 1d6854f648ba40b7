"""Lets `python -m partywall` stand for the command."""

from partywall.cli.main import main

main()
