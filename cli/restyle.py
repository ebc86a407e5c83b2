"""Running one workflow over many photos."""

import copy
import hashlib
import io
import json
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from . import CommandError, workflows
from .client import Graph, JobError, Server
from .contact_sheet import contact_sheet
from .photos import encoded, find_photos, read_picture
from .results import Results, write

QUEUED = 3  # jobs kept on the server, so that it never waits for an upload
HOPELESS = 3  # this many failures in a row with one message are not the photos' fault


@dataclass(frozen=True)
class Job:
    photo: Path | None
    relative: Path
    stamp: str
    target: Path


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


class Batch:
    """Checks everything that it can on construction, before a server is needed."""

    def __init__(self, name: str, graph: Graph, photos: list[Path], style: Path | None, out: Path) -> None:
        self.name, self.graph, self.out = name, graph, out
        for title, given, flag in ((workflows.PHOTO, photos, "photos"), (workflows.PAINTING, style, "--style")):
            if bool(workflows.picture_input(graph, title)) != bool(given):
                raise CommandError(f"The workflow {name} {'takes no' if given else 'needs'} {flag}.")
        if any(path.is_file() for path in (out, *out.parents)):
            raise CommandError(f"--out must be a folder, but {out} is, or lies in, a file.")
        try:
            self.painting = encoded(style) if style else None
        except JobError as error:
            raise CommandError(f"The style {style} {error}.") from None
        self.photos: dict[Path | None, Path] = {**find_photos(photos)} if photos else {None: Path(name)}  # type: ignore[dict-item]
        self.results = Results(out, list(self.photos.values()))
        self.done: list[Job] = []
        self.skipped = 0
        self.failures: dict[Path, str] = {}

    def _plan(self, photo: Path | None, settings: bytes) -> Job | None:
        relative = self.photos[photo]
        try:
            content = photo.read_bytes() if photo else b""
        except OSError as error:
            raise JobError(f"cannot be read ({error.strerror})") from error
        stamp = _digest(settings, content, relative.name.encode(errors="surrogateescape"))
        target, exists = self.results.claim(relative, stamp)
        job = Job(photo, relative, stamp, target)
        if not exists:
            return job
        self.done.append(job)
        self.skipped += 1
        return None

    def _collect(self, server: Server, job: Job, queued: str) -> None:
        first, *others = server.pictures(queued)
        for number, picture in enumerate(others, 2):
            stamp = _digest(job.stamp.encode(), bytes([number]))
            path, exists = self.results.claim(job.relative, stamp)
            if not exists:
                write(path, picture, stamp)
                tqdm.write(str(path))
        write(job.target, first, job.stamp)  # last, because it marks the job as done
        tqdm.write(str(job.target))
        self.done.append(job)

    def run(self, server: Server, adapt: Callable[[Graph], Graph] = lambda graph: graph) -> None:
        graph = copy.deepcopy(self.graph)
        if self.painting and (painting := workflows.picture_input(graph, workflows.PAINTING)):
            painting["image"] = server.upload(*self.painting)
        settings = json.dumps(adapt(graph), sort_keys=True).encode()
        pending: deque[tuple[Job, str]] = deque()
        refusals: deque[str] = deque(maxlen=HOPELESS)

        def submit(photo: Path | None) -> bool:
            if not (job := self._plan(photo, settings)):
                return False
            if photo and (inputs := workflows.picture_input(graph, workflows.PHOTO)):
                inputs["image"] = server.upload(*encoded(photo))
            prompt = adapt(workflows.without_previews(graph))
            pending.append((job, server.queue(prompt, workflows.editor_graph(self.name, graph))))
            return True

        def collect() -> None:
            job, queued = pending[0]
            try:
                self._collect(server, job, queued)
                refusals.clear()
            except JobError as error:
                self.failures[job.photo or job.relative] = str(error)
                refusals.append(str(error))
                if refusals.count(str(error)) == HOPELESS:
                    raise CommandError(f"Stopped after {HOPELESS} failures in a row. {error}") from None
            pending.popleft()
            progress.update()

        try:
            with tqdm(total=len(self.photos), unit="photo", disable=None) as progress:
                for photo, relative in self.photos.items():
                    try:
                        progress.update(not submit(photo))
                    except JobError as error:
                        self.failures[photo or relative] = str(error)
                        progress.update()
                    if len(pending) == QUEUED:
                        collect()
                while pending:
                    collect()
        finally:
            if pending:
                with suppress(CommandError):
                    server.cancel([queued for _, queued in pending])

    def write_contact_sheet(self) -> None:
        jobs = sorted(self.done, key=lambda job: job.target)
        stamp = _digest(*(job.stamp.encode() for job in jobs))
        path, exists = self.results.claim(Path("contact-sheet"), stamp)
        if jobs and not exists:
            files = [file for job in jobs for file in (job.photo, job.target) if file]
            png = io.BytesIO()
            contact_sheet(((file.name, read_picture(file)) for file in files), columns=8).save(png, "PNG")
            write(path, png.getvalue(), stamp)
            print(path)

    def report(self) -> None:
        for photo, reason in self.failures.items():
            print(f"Failed: {photo}: {reason}", file=sys.stderr)
        written, left = len(self.done) - self.skipped, len(self.photos) - len(self.done) - len(self.failures)
        summary = f"{written} done, {self.skipped} done before, {len(self.failures)} failed."
        print(summary + (f" Run the same command again for the other {left}." if left else ""), file=sys.stderr)
