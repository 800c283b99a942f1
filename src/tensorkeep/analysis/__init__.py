"""What each tensor is for, and whether it is sound: the findings that runs and commands share."""
