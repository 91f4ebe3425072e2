"""Orders the steps of a plan, and gives each stored value a place in memory."""
