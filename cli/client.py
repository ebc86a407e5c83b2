"""ComfyUI's HTTP API."""

import hashlib
import time
from typing import Any

import requests

from . import CommandError

Graph = dict[str, dict[str, Any]]
FOLDER = "instantstyle-plus"  # in the server's input and output folders
POLL_SECONDS = 0.02


class JobError(CommandError):
    """One job failed; the server can take the next."""


class Server:
    def __init__(self, url: str) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.session = requests.Session()
        self.client_id = FOLDER

    def request(self, method: str, path: str, **options: Any) -> requests.Response:
        try:
            response = self.session.request(method, self.url + path, timeout=(5, 300), **options)
        except requests.RequestException as error:
            raise CommandError(
                f"No answer from ComfyUI at {self.url}. Start it, or give its address with --server."
            ) from error
        if response.status_code == 413:
            raise JobError("too large for the server; start ComfyUI with a higher --max-upload-size")
        if not response.ok and (path, response.status_code) != ("/prompt", 400):
            raise CommandError(
                f"{self.url}{path} answered {response.status_code} {response.reason}. "
                "Check that this is ComfyUI and that its disk has room; its log says more."
            )
        return response

    def get(self, path: str) -> Any:
        try:
            return self.request("GET", path).json()
        except requests.JSONDecodeError:
            raise CommandError(f"{self.url} is not ComfyUI. Give its address with --server.") from None

    def upload(self, data: bytes, suffix: str) -> str:
        """Returns the name for Load Image. Naming by content means that no other picture is replaced."""
        name = hashlib.sha256(data).hexdigest()[:24] + suffix
        form = {"subfolder": FOLDER, "overwrite": "true"}
        self.request("POST", "/upload/image", files={"image": (name, data)}, data=form)
        return f"{FOLDER}/{name}"

    def queue(self, graph: Graph, workflow: Any = None) -> str:
        extra = {"extra_pnginfo": {"workflow": workflow}} if workflow else {}
        body = {"prompt": graph, "extra_data": extra, "client_id": self.client_id}
        reply = self.request("POST", "/prompt", json=body).json()
        problems = [
            f"{node['class_type']}: {error['message']} ({error['details']})"
            for node in reply.get("node_errors", {}).values()
            for error in node["errors"]
        ]
        if problems or "error" in reply:
            raise CommandError("ComfyUI refused the workflow. " + ("; ".join(problems) or reply["error"]["message"]))
        return reply["prompt_id"]

    def _pending(self, job: str) -> bool:
        return any(item[1] == job for items in self.get("/queue").values() for item in items)

    def wait(self, job: str) -> dict[str, Any]:
        """The job's history entry."""
        polls = 0
        while not (history := self.get(f"/history/{job}")):
            polls += 1
            if polls % 25 == 0 and not self._pending(job) and not self.get(f"/history/{job}"):
                raise CommandError("ComfyUI has lost the job: it was restarted, or its queue was cleared.")
            time.sleep(POLL_SECONDS * min(10, 1 + polls // 50))
        for kind, details in history[job]["status"]["messages"]:
            if kind == "execution_error":
                raise JobError(f"{details['node_type']}: {details['exception_message'].strip()}")
            if kind == "execution_interrupted":
                raise JobError("cancelled on the server")
        return history[job]

    def pictures(self, job: str) -> list[bytes]:
        files = [file for output in self.wait(job)["outputs"].values() for file in output.get("images", [])]
        return [self.request("GET", "/view", params=file).content for file in files]

    def cancel(self, jobs: list[str]) -> None:
        """Only these jobs: the queue may hold other people's."""
        self.request("POST", "/queue", json={"delete": jobs})
        for job in jobs:
            self.request("POST", "/interrupt", json={"prompt_id": job})
