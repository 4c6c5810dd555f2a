from cpmon.cli import main

main()
