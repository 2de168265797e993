"""Model cards that contain both mlxq's generated text and the user's own."""

__all__: list[str] = []
