"""Read the model's tokens as thoughts, text and tool calls. Start at parser.py."""
