"""`mlxq upload`: the model card, the upload plan and the upload itself."""

__all__: list[str] = []
