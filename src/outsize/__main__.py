"""Makes `python -m outsize` the `outsize` command. That is how torchrun starts it."""

from outsize.cli.main import main

main()
