"""Files that hold other files. Each is read as a folder whose members are sources."""
