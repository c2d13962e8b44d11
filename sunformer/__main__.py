from sunformer.cli.main import main

main()
