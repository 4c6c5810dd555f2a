"""What several packages of built-in plugins use. They import this one, and never one another."""
