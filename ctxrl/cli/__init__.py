"""The command line: one file per subcommand, which parses, wires the parts, calls core and prints."""
