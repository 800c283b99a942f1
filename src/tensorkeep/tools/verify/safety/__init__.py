"""`verify --safe`: looks for anything but plain data in every pickle of a file or a folder."""
