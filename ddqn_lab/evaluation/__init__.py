"""From a policy to a score: when a task is solved, and which weights a run keeps."""
