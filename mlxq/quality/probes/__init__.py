"""Probes: whether a quantized model still stops, calls tools, reasons, copies and retrieves.

KL is an average, and can hide a broken behaviour. Each probe is a set of items with one correct
reply. An item is correct if greedy decoding would produce its deciding tokens. That is true exactly
when each of them is the model's first choice after the correct tokens before it, which one forward
pass can check. In most probes, several items form the turns of one conversation, so that they share
its long system prompt.

    items.py          the requests and replies, from a seed and model-written lists
    conversations.py  items as tokens in a model's own chat form
    greedy.py         which items a model gets right
    comparing.py      a checkpoint's items beside its source's
"""

__all__: list[str] = []
