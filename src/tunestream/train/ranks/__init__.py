"""One model on several devices of a machine, a process for each, over torch.distributed.

Rank 0 is the process that loads the model. It alone has the data, the optimiser and the checkpoint, which
therefore don't depend on the number of ranks. It divides each pass of the model among the ranks, and adds up
their gradients, so every task and its scoring use them without knowing.
"""
