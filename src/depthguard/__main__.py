from depthguard.cli.main import main

main()
