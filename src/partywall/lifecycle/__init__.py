"""Which of a model's runtimes may serve, and what moves one into quarantine and out again."""
