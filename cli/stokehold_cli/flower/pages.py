"""The handlers of Flower that Stokehold replaces."""

import re
from pathlib import Path
from typing import Any

from flower.api import BaseApiHandler, control, tasks
from flower.urls import handlers
from flower.views.broker import BrokerView
from tornado import template, web

from stokehold_core.jobs.errors import Unavailable, UnknownJob
from stokehold_core.store import Store
from stokehold_core.store.keys import queue_name

# These would hand out answers or take prompts.
_REMOVED = (tasks.TaskResult, tasks.TaskApply, tasks.TaskAsyncApply, tasks.TaskSend, tasks.TaskAbort)


class _Queues:
    """Counts come from the store. kombu's lists miss the tenant queues and hold cancelled jobs."""

    application: Any

    def get_broker(self) -> "_Queues":
        return self

    async def queues(self, _names: list[str]) -> list[dict[str, Any]]:
        store: Store = self.application.store
        return [
            {
                "name": queue_name(model.name),
                "messages": model.waiting + model.running,
                "messages_unacknowledged": model.running,
                "messages_ready": model.waiting,
                "consumers": sum(worker.state == "ready" and not model.paused for worker in model.workers),
            }
            for model in await store.survey()
        ]


class _Revoke(control.TaskRevoke):  # type: ignore[misc]
    """A broadcast is lost when no worker is up, so the store is asked first."""

    @web.authenticated
    async def post(self, job_id: str) -> None:
        if self.application.options.read_only:
            raise web.HTTPError(403, "Read only mode is enabled")
        try:
            won = await self.application.store.cancel(job_id)
        except UnknownJob:  # a plain producer's that no worker has seen, or a task of the user's own
            await self.application.store.revoke(job_id)
            await super().post(job_id)
        except Unavailable as error:
            raise web.HTTPError(503, "%s", error) from None
        else:
            self.write({"message": "The job was cancelled" if won else "The job had already ended"})


class _OwnPagesOnly(BaseApiHandler):  # type: ignore[misc]
    """With no login, Flower's API is shut or open to every web site. This opens it to its own pages."""

    def prepare(self) -> None:
        pass

    def check_xsrf_cookie(self) -> None:
        options = self.application.options
        if options.basic_auth or options.auth or self.unauthenticated_api:
            super().check_xsrf_cookie()
        else:
            web.RequestHandler.check_xsrf_cookie(self)


def routes() -> list[tuple[str, type]]:
    """They go before Flower's own."""
    replaced: list[tuple[str, type]] = [("/broker", type("BrokerView", (_Queues, BrokerView), {}))]
    for route in handlers:
        if isinstance(route, tuple) and issubclass(stock := route[1], BaseApiHandler):
            handler = _Revoke if stock is control.TaskRevoke else stock
            bases = (_OwnPagesOnly,) if stock in _REMOVED else (_Queues, handler, _OwnPagesOnly)
            replaced.append((route[0], type(stock.__name__, bases, {})))
    return replaced


_UNLESS_OURS = r"{% if 'stokehold_queue' not in worker['stats'] %}\g<0>{% end %}"

# For each of Flower's templates: a pattern, and what replaces it.
TEMPLATE_EDITS = {
    # A task that is still in the queue gets a Revoke button too.
    "task.html": {'elif task.state == "RECEIVED"': 'elif task.state in ("PENDING", "RECEIVED")'},
    "worker.html": {
        # A fleet worker refuses these controls. The user's own workers keep them.
        r'<li>\s*<button id="worker-pool-restart".*?</li>': _UNLESS_OURS,
        r'<section class="worker-panel worker-controls-panel".*?</section>': _UNLESS_OURS,
        r'<li [^>]*><a class="nav-link" id="worker-tab-limits".*?</li>': _UNLESS_OURS,
        r'<div class="tab-pane fade" id="tab-limits".*?<!-- end limits tab -->': _UNLESS_OURS,
        # The only queue that it can add is its own, which resumes it.
        '<input id="add-consumer-name"': (
            r"\g<0> {% if 'stokehold_queue' in worker['stats'] %}"
            """readonly value="{{ worker['stats']['stokehold_queue'] }}"{% end %}"""
        ),
    },
}


class Templates(template.Loader):
    def _create_template(self, name: str) -> template.Template:
        source = Path(self.root, name).read_text("utf-8")
        for pattern, replacement in TEMPLATE_EDITS.get(name, {}).items():
            source = re.sub(pattern, replacement, source, flags=re.DOTALL)
        return template.Template(source, name=name, loader=self)
