"""Model cards, remote code, format validation and uploads to the Hub."""
