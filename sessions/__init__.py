"""What is recorded and what is made of it. Knows no HTTP."""
