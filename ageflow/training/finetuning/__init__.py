"""End-to-end fine-tuning by gradient descent."""
