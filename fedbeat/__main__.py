from fedbeat.cli.main import main

main()
