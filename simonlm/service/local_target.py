"""The `Target` for a local model. It borrows the model from pool.py, which loads and unloads it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from simonlm.attachments import attachments_in, replace_attachments
from simonlm.catalogue import mmproj
from simonlm.errors import BadRequest, CantFetch, SimonError, TooLarge, Unavailable
from simonlm.queries import Answer, CountPictures, Embed, Query, Rerank
from simonlm.request import Attachment, ChatRequest
from simonlm.service.local_model import LocalModel
from simonlm.service.mmproj_download import MAX_DOWNLOAD_WAIT_SECONDS
from simonlm.service.model_status import ModelState, ModelStatus
from simonlm.service.pool import ModelPool
from simonlm.service.pull import download
from simonlm.service.search import RequestSearch
from simonlm.service.target import Generate, OnDownload, Target
from simonlm.settings import Settings

FETCH_RETRY_SECONDS = 600
SMALL_DOWNLOAD_BYTES = 10**9


class LocalTarget(Target):
    def __init__(self, name: str, pool: ModelPool, settings: Settings) -> None:
        self._pool, self._first_model = pool, pool.models[name]
        super().__init__(name, self._first_model.entry, settings)

    @property
    def _model(self) -> LocalModel:
        """The pool replaces a model whose files have changed."""
        return self._pool.models.get(self.name, self._first_model)

    @property
    def ready(self) -> bool:
        return bool(self._model.fetched) or super().ready

    @property
    def skip_reason(self) -> SimonError | None:
        """A route must not make every request wait for a download that has already failed."""
        failure = self._model.recent_fetch_failure(FETCH_RETRY_SECONDS)
        return failure if failure and (isinstance(failure, TooLarge) or not self.ready) else None

    @property
    def status(self) -> ModelStatus:
        model, worker = self._model, self._model.worker if self._model.loaded else None
        n_ctx = model.n_ctx or self.entry.n_ctx_under(self._settings)
        caps = n_ctx and n_ctx - 1, self._max_tokens_cap
        return ModelStatus(
            self.name,
            self._state(),
            n_ctx,
            min(filter(None, caps), default=None),
            self.entry.aliases,
            progress=model.progress or model.mmproj.progress,
            problem=str(model.failure or ""),
            jobs=len(model.queued) + (worker.jobs if worker else 0),
            info=model.fetched.info if model.fetched else None,
            idle_seconds=model.idle_seconds(self._settings),
            parallel=worker.config.parallel if worker else None,
            on_gpu=worker.config.on_gpu if worker else None,
            memory_bytes=worker.memory_bytes if worker else None,
            seconds_to_unload=model.seconds_to_unload(self._settings),
        )

    async def load(
        self, on_download: Callable[[], None] = lambda: None, keep_alive: float | None = None
    ) -> None:
        async with self._pool.lease(self.name, on_download, keep_alive):
            pass

    @asynccontextmanager
    async def _acquire(
        self, request: ChatRequest, search: RequestSearch, on_download: OnDownload
    ) -> AsyncIterator[Generate]:
        async with self._pool.lease(self.name, on_download, request.keep_alive) as worker:
            # Prefill the earlier messages during the web search, which changes only the last one.
            if search.pending and request.messages[-1].role == "user":
                worker.prefill_when_idle(request)
            yield worker.chat

    async def _answer(self, query: Query, via: tuple[str, ...]) -> Answer:
        if isinstance(query, Embed | Rerank) and not (self.ready or self.skip_reason):
            await self._wait_for_small_download()
        keep_alive = query.options.keep_alive if isinstance(query, Embed | Rerank) else None
        async with self._pool.lease(self.name, None, keep_alive) as worker:
            return await worker.ask(query)

    async def _with_attachments_ready(
        self, request: ChatRequest, on_download: OnDownload
    ) -> ChatRequest:
        request = await super()._with_attachments_ready(request, on_download)
        if not attachments_in(request):
            return request
        if self._lacks_mmproj():
            # This also converts a model, with its mmproj, and refuses a broken file.
            async with self._pool.lease(self.name, on_download, request.keep_alive) as worker:
                pictures = await worker.ask(CountPictures(request))
            if pictures.value and self._lacks_mmproj():
                request = await self._wait_for_mmproj(request, on_download)
        self._pool.load_again_if_mmproj_changed(self.name)
        return request

    def _lacks_mmproj(self) -> bool:
        return self.sees is not False and not mmproj.on_disk(self.entry, self._settings)

    async def _wait_for_mmproj(self, request: ChatRequest, on_download: OnDownload) -> ChatRequest:
        """If it doesn't come, a request whose images are all optional goes on without them."""
        try:
            await self._model.mmproj.wait(self.name, self.entry, self._settings, on_download)
        except Unavailable as error:
            reason = str(error)
            if isinstance(error, CantFetch) and not self.sees:
                return request  # The model then answers as any other that can't see.

            def leave_out_image(attachment: Attachment) -> list[Attachment]:
                if attachment.kind == "image":
                    raise BadRequest(reason)
                return [attachment]

            try:
                return replace_attachments(request, leave_out_image)
            except BadRequest:
                raise error from None
        return request

    async def _wait_for_small_download(self) -> None:
        """A reply that can't stream has no heartbeats, so it waits only as long as clients do."""
        # After a timeout or a failure, the lease reports the model's state.
        with suppress(TimeoutError, SimonError):
            async with asyncio.timeout(MAX_DOWNLOAD_WAIT_SECONDS):
                async with aclosing(download(self._pool, self.name)) as reports:
                    async for progress in reports:
                        if progress.total > SMALL_DOWNLOAD_BYTES:
                            return

    def _state(self) -> ModelState:
        if self._model.loaded:
            return "loaded"
        if self._model.loading:
            return self._model.progress.stage if self._model.progress else "loading"
        if self._model.failure:
            return "failed"
        return "on_disk" if super().ready else "not_downloaded"
