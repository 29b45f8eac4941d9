"""What operators read: the state of the whole installation, its history, and every batch."""
