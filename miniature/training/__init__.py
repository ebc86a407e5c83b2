"""The miniature's trainer."""
