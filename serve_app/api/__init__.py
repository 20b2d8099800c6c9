"""The HTTP protocols. Each maps straight to a Conversation, and from events."""
