"""Probes: whether a quantized model still stops, calls tools, reasons, copies and retrieves.

A KL is a mean, and can hide a broken habit. Each probe is a set of items with one right reply. An
item is right when greedy decoding would give the tokens that decide it. That is so exactly when
each of them is the model's first choice after the right ones before it, which one forward pass
shows. Several items are the turns of one conversation, so that they share its long system prompt.

    items.py          the requests and replies, from a seed and model-written lists
    conversations.py  items as tokens in a model's own chat form
    greedy.py         which items a model gets right
    comparing.py      a checkpoint's items beside its source's
"""

__all__: list[str] = []
