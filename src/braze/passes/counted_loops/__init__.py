"""Takes out of counted loops the work that does not depend on their carries, and the copies that they would pay."""
