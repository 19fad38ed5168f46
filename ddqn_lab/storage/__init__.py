"""From dicts to files, and back."""
