from mlxq import Progress


class Interrupting(Progress):
    """Counts the work of one stage, and raises `error` after `limit` of it."""

    def __init__(self, limit=float("inf"), error=KeyboardInterrupt, during="Quantizing"):
        super().__init__()
        self.limit, self.error, self.during = limit, error, during
        self.solved, self.stages = 0, [""]

    def stage(self, name, total):
        self.stages.append(name)

    def advance(self, amount=1):
        self.solved += amount * (self.stages[-1] == self.during)
        if self.solved > self.limit:
            raise self.error


class AtStage(Progress):
    def __init__(self, name, act):
        super().__init__()
        self.name, self.act = name, act

    def stage(self, name, total):
        if name.startswith(self.name):
            self.act()
