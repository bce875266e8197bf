"""The parts of training with rewards: prompts with their rows, and reward functions."""
