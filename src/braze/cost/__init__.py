"""What a machine can do, what work costs on it, and the numbers that steer the compiler."""
