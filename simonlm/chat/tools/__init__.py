"""Tool calling: `tool_choice`, the streaming tool parser, and one file for each call format."""
