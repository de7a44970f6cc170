"""Decides which waiting step starts next, and on which GPUs.

Only `broker` does I/O. The modules, in reading order:

- claims: what a step waits for (a claim), how it shares a GPU (a tenant), and what other runs and
  processes use.
- budget: the cores and RAM that parallel steps share.
- order, lines: the rank of a step, and the lines in which similar steps wait.
- scheduler: the queue of one run. It uses `fair` to divide GPUs among steps.
- turns, broker: how a run takes turns with the other runs on the host.
- estimates: how many steps of a tool can share a GPU.
- forecast: how long the run still needs.
"""
