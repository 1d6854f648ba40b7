"""What an operator can do and look up. The commands and the console both go through service.py."""
