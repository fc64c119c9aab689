"""What the replicas of one supervisor have in common."""

from stokehold_core.store import Store
from stokehold_worker.supervisor.changes import Changes
from stokehold_worker.supervisor.changing.commits import Commits
from stokehold_worker.supervisor.loading import Loading

REDIS_PATIENCE_SECONDS = 2


class Context:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.changes = Changes()
        self.redis_answers = False
        self.stopping = False
        self.loading = Loading(self.changes)
        self.commits = Commits(store)
