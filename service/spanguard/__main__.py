from spanguard.cli.main import main

main()
