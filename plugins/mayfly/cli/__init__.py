"""The `mayfly` command. Each command imports what it needs when it runs, so that the quick ones stay quick."""
