"""What is added to the loop from outside it."""
