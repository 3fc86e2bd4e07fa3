"""The `outsize` command.

main.py is the entry point, and commands.py declares the commands. Each command does its work in a
module of its own name, which is imported only when it runs.
"""
