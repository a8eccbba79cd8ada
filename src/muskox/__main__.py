from muskox.cli.main import main

main()
