"""Acting, storing transitions, and updating networks."""
