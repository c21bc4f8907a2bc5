"""The DataLoader. docs/architecture.md has the picture of who sends what to whom."""
