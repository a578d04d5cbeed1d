"""One script per subcommand."""
