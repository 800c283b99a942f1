"""A run is a sequence of steps. Whatever lists, orders, resumes or deletes steps asks here."""
