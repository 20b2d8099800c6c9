"""What happens around every request, whatever its protocol. Start at middleware.py."""
