"""Metrics, health, the API, the MCP server and the console."""
