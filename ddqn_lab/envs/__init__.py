"""Creating, checking and stepping environments."""
