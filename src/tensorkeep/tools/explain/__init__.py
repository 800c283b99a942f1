"""`explain`: where the bytes go, and how to get them back."""
