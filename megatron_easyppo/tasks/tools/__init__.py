"""The `tools` task: the model's native tool calls, answered by Python functions and MCP servers."""
