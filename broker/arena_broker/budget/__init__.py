"""Who holds which memory, who may have more, and who is waiting for it."""
