"""The parts of training with rewards: prompts with their rows, sampled answers, and reward functions."""
