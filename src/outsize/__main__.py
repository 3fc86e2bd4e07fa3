from outsize.cli.main import main

main()
