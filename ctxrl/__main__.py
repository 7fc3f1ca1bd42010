from ctxrl.cli.app import main

main()
