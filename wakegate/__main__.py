from wakegate.cli.main import main

main()
