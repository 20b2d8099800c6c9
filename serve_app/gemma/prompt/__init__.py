"""Write a conversation as the model's prompt. Start at render.py."""
