"""Models written with mlxq.nn, as examples for app authors."""
