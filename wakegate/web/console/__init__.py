"""The web console: pages rendered on the server, over the same operations as the commands."""
