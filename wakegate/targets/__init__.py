"""What a wake calls: one file a kind, behind one small protocol."""
