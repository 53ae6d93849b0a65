"""Find changes with SELECT alone, by comparing the hash of each row with the one last seen."""
