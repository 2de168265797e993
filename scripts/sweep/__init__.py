"""Every architecture of the stock libraries, built tiny, converted and judged by them."""
