"""Calibration records, and writing them as JSON Lines."""

import json

PAIRS = [("Name a fruit; any.", 'A "quince",\nor a fig.'), ("Größer als 2?", "3")]
CHATS = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in PAIRS]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()
