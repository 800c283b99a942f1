"""What the commands that cover a whole folder share."""
