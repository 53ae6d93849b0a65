"""What operators and agents can do, shared by the command line and the web front."""
